"""The examples as a user runs them: at their own sizes, each in a new process."""

import numpy as np
from example_runs import each_example
from processes import run, run_code


@each_example
def test_example(example, tmp_path):
    picture = tmp_path / "picture.png"
    output = run(example.path, "--picture", picture, PYTHONWARNINGS="error")
    example.assert_succeeded(output, picture)


def test_colour_transfer_agrees_with_ott(tmp_path):
    source = """
        import jax.numpy as jnp, numpy as np, sys
        from ott.geometry.pointcloud import PointCloud
        from ott.solvers.linear import solve
        from sklearn.datasets import load_sample_image
        from examples.colour_transfer import sinkhorn, transport
        x, y = (
            jnp.asarray(load_sample_image(name).reshape(-1, 3)[::step] / 255)
            for name, step in (("china.jpg", 2001), ("flower.jpg", 2503))
        )
        plan = solve(PointCloud(x, y, epsilon=0.02), threshold=1e-6)
        f, g = sinkhorn(x, y, [0.02] * 300)
        ours = f.mean() + g.mean(), *transport(x, y, g, 0.02).ravel()
        theirs = plan.reg_ot_cost, *(len(x) * plan.matrix @ y).ravel()
        np.save(sys.argv[1], [ours, theirs])
    """
    run_code(source, tmp_path / "both.npy")
    np.testing.assert_allclose(*np.load(tmp_path / "both.npy"), rtol=0, atol=2e-5)
