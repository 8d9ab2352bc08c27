from tests.worker.test_steps_on_devices import *
@pytest.mark.parametrize("step", [reporting_step,None,reporting_step])
def test_x(placed, accelerator, step):
    def wide():
        return network(nn.Linear(8, 256), *[nn.Linear(256, 256) for _ in range(24)], nn.Linear(256, 8))
    model, options, batches = Case(wide, optimizer=adam, train_step=step, sizes=(6,)).made(7)
    size = sum(each.nbytes for each in model.parameters())
    w=placed(model, 2, **options); out=[]
    for b in (batches[:4],batches[4:]):
        with accelerator.counting() as c: w.fit(b)
        out.append([round(max(getattr(e,k) for e in c.workers)/size,2) for k in ("peak_bytes","live_bytes")])
    print("PEAK",out, w.worker_pids)
