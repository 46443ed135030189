"""A step of a Lennard-Jones liquid in GROMACS and in LAMMPS, by their own clocks.

Their step also integrates, and has its share of the upkeep of a neighbour list.
"""

import os
import pathlib
import re
import subprocess
import tempfile

import numpy as np

from benchmarks.measure import cores

CUTOFF = 2.5
# In reduced units, as in LAMMPS's own benchmark.
_SKIN, _STEP, _TEMPERATURE = 0.3, 0.005, 1.44
# GROMACS gets argon: its length in nm, energy in kJ/mol and as a temperature, and time in ps.
_SIGMA, _EPSILON, _KELVIN, _TAU = 0.34, 0.996, 119.8, 2.15


def _run(files: dict[str, str], *commands: str) -> str:
    """All that they print."""
    with tempfile.TemporaryDirectory() as folder:
        for name, text in files.items():
            pathlib.Path(folder, name).write_text(text)
        environment = os.environ | {"OMP_NUM_THREADS": str(cores())}
        return "".join(
            subprocess.check_output(
                command.split(), cwd=folder, env=environment, text=True, stderr=subprocess.STDOUT
            )
            for command in commands
        )


def gromacs(x: np.ndarray, length: float, steps: int = 100) -> float:
    """Seconds a step, after as many to warm up."""
    atoms = "".join(
        f"{1:5}AR      AR{1:5}{a:8.3f}{b:8.3f}{c:8.3f}\n" for a, b, c in (_SIGMA * x).tolist()
    )
    topology = {
        "defaults": "1 2 no 1 1",
        "atomtypes": f"AR 18 39.948 0 A {_SIGMA} {_EPSILON}",
        "moleculetype": "AR 1",
        "atoms": "1 AR 1 AR AR 1 0 39.948",
        "system": "liquid",
        "molecules": f"AR {len(x)}",
    }
    settings = {
        "dt": _STEP * _TAU,
        "nsteps": 2 * steps,
        "gen-vel": "yes",
        "gen-temp": _TEMPERATURE * _KELVIN,
        "rvdw": CUTOFF * _SIGMA,
        "rcoulomb": CUTOFF * _SIGMA,
        "rlist": (CUTOFF + _SKIN) * _SIGMA,
        "verlet-buffer-tolerance": -1,
        "nstlist": 10,
    }
    files = {
        "conf.gro": f"liquid\n{len(x)}\n{atoms}" + f"{_SIGMA * length} " * 3 + "\n",
        "topol.top": "".join(f"[ {name} ]\n{line}\n" for name, line in topology.items()),
        "grompp.mdp": "".join(f"{name} = {value}\n" for name, value in settings.items()),
    }
    running = f"gmx mdrun -ntmpi 1 -nb cpu -pin off -noconfout -resetstep {steps}"
    output = _run(files, "gmx grompp -maxwarn 3", running)
    return float(re.findall(r"Time:\s+\S+\s+(\S+)", output)[0]) / (steps + 1)


def lammps(x: np.ndarray, length: float, steps: int = 40) -> float:
    """Likewise."""
    header = [f"{len(x)} atoms", "1 atom types", *(f"0 {length} {k}lo {k}hi" for k in "xyz")]
    atoms = (f"{i} 1 {a} {b} {c}" for i, (a, b, c) in enumerate(x.tolist(), 1))
    script = f"""
        units lj
        read_data atoms
        mass 1 1
        velocity all create {_TEMPERATURE} 1
        pair_style lj/cut {CUTOFF}
        pair_coeff 1 1 1 1
        neighbor {_SKIN} bin
        neigh_modify delay 0 every 1 check yes
        fix 1 all nve
        run {steps}
        run {steps}
    """
    files = {"atoms": "\n".join(["liquid", "", *header, "", "Atoms", "", *atoms, ""]), "in": script}
    output = _run(files, f"lmp -in in -suffix {'opt' if cores() == 1 else 'omp'}")
    return float(re.findall(r"Loop time of (\S+)", output)[-1]) / steps
