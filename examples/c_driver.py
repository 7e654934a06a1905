"""Export a walking controller, and run it in real time from the C++ program in `driver/`.

python examples/c_driver.py mujoco_menagerie/unitree_go2/scene.xml
"""

import argparse
import subprocess
import tempfile
from pathlib import Path

import jax
import mujoco
import numpy as np
import plant

import kinegrad as kg
from kinegrad import costs, mpc


def build(controller, folder):
    """Export the controller, and link the driver with it and with the MuJoCo of Python's wheel."""
    library = kg.export.library(controller, Path(folder, "library"), name="robot")
    wheel, program = Path(mujoco.__file__).parent, Path(folder, "driver")
    source = Path(__file__).parent / "driver" / "driver.cpp"
    includes = ["-I", library, "-isystem", wheel / "include"]
    libraries = [library / "librobot.a", *wheel.glob("libmujoco.so*"), f"-Wl,-rpath,{wheel}"]
    flags = ["-std=c++17", "-O2", "-Wall", "-Wextra", "-lm", "-pthread", "-o", program]
    subprocess.run(["c++", source, *includes, *libraries, *flags], check=True)
    return program


def run(program, path, sys, seconds, *flags):
    """The states that the driver measured."""
    log = program.with_name("log.csv")
    subprocess.run([program, path, str(seconds), log, *flags], check=True)
    time, qpos, qvel = np.split(np.loadtxt(log, delimiter=","), [1, 1 + sys.nq], 1)
    states = jax.vmap(lambda t, q, v: sys.state(time=t, qpos=q, qvel=v))(time[:, 0], qpos, qvel)
    return jax.tree.map(np.asarray, states)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default=kg.builtin_models()["quadruped"], help="MJCF")
    parser.add_argument("--speed", type=float, default=0.4, help="[m/s]")
    parser.add_argument("--seconds", type=float, default=10.0)
    parser.add_argument("--replay", metavar="HTML", help="save the motion as a page")
    args = parser.parse_args()
    jax.config.update("jax_enable_x64", True)

    sys = kg.load(args.model)
    controller = mpc.Controller(sys, cost=costs.walking(sys, args.speed))
    with tempfile.TemporaryDirectory() as folder:
        states = run(build(controller, folder), args.model, sys, args.seconds)
    print(f"It walked at {plant.final_speed(states):.3f} m/s, for a command of {args.speed:g}.")
    if args.replay:
        kg.view.replay(sys, states).save(args.replay)


if __name__ == "__main__":
    main()
