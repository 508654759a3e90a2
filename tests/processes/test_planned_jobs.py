"""Estimates and plans in a job of several processes."""

from mpikit import ROOT, run_script


def test_every_process_gets_one_plan_and_trains_with_the_dense_losses(tmp_path):
    source = f"""
        sys.path += [{str(ROOT / "tests")!r}, {str(ROOT / "examples")!r}]
        import plankit, zlib

        model, batch = plankit.build("tables", 0.125)
        plan = dist.auto_plan(model, plankit.loss_of(model), *batch)
        assert plan.mesh.process_ids == [0, 1]
        found = []
        for step, args in (
            plankit.by_hand(*plankit.build("tables", 0.125)),
            plankit.by_plan(model, batch, plan),
        ):
            found.append([float(step(*args)) for _ in range(3)])
        np.testing.assert_allclose(*found, rtol=1e-4)
        estimate = dist.estimate(step, *args)
        with mc.trace() as trace:
            step(*args)
        assert estimate.collectives == trace.collectives != []
        say(zlib.crc32(plan.summary().encode()))
    """
    run = run_script(tmp_path, source)
    first, second = run.succeeded()
    assert first == second
