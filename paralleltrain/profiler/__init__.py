"""Where the time of a fit goes, on each worker, and which setting would win it back."""

from paralleltrain.profiler.report import Operator, Profile
from paralleltrain.profiler.timed import Profiler, profile

__all__ = ["Operator", "Profile", "Profiler", "profile"]
