"""`rhostream solve`."""

import sys
from typing import Annotated

from rhostream.cli import options
from rhostream.cli.options import make_option
from rhostream.cli.policy_table import print_policy
from rhostream.cli.tables import Format, FormatOption
lazy from rhostream_envs import solver
lazy from rhostream_envs.loading import make_env
lazy from rhostream_envs.model import model_of


def solve_env(
    env: options.EnvName,
    discount: Annotated[
        float | None, make_option("discount", "Else average reward.", "0..1", min=0, max=1)
    ] = None,
    arguments: options.EnvArgs = None,
    output_format: FormatOption = Format.TABLE,
) -> None:
    """Print a simulator's exact best policy, and what it earns."""
    model = model_of(make_env(env, **options.parse_assignments(arguments)))
    solution = solver.solve(model, discount)
    spaces = options.build_env_settings("solved", env, arguments, None, algorithm="random").spaces
    print_policy(spaces, solution.policy.tolist(), solution.values.tolist(), output_format)
    objective = "average reward" if discount is None else f"return at discount {discount:g}"
    lines = [f"optimal {objective}: {solution.optimum:.6f}"]
    if discount is None and model.terminated.any():
        lines.append("Each episode leads into the next here; --discount 1 gives the mean return.")
    print("", *lines, sep="\n", file=sys.stdout if output_format == Format.TABLE else sys.stderr)
