import os

# Before torch loads. Its idle threads would spin on the cores that other tests are using.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
