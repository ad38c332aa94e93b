"""The command line: python -m bench."""

import argparse
import os
import sys
from pathlib import Path

from bench.arguments import absolute, add_peer_option, positive
from bench.cases import CASES
from bench.cluster import command as cluster
from bench.kv import command as kv
from bench.moe import command as moe
from bench.parallel import command as parallel
from bench.programs import BenchError
from bench.quality import command as quality
from bench.quant import command as quant
from bench.report import markdown
from bench.results import Results
from bench.session import SERVE_CASE, Plan, Session
from bench.shapes import BITS_PER_WEIGHT, SHAPES

SOURCE_DIR = Path(__file__).resolve().parent.parent


def _add_common_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--work", type=absolute, default=SOURCE_DIR / "build-bench", help="for models and results")
    add("--build", type=absolute, default=SOURCE_DIR / "build", help="shoal's build folder")
    add("--threads", type=positive, default=len(os.sched_getaffinity(0)), help="for each engine")


def _add_comparison_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_peer_option(parser)
    add("--results", type=absolute, help="default: results.json in the work folder")
    for flag, choices in (
        ("--shape", list(SHAPES)),
        ("--type", list(reversed(BITS_PER_WEIGHT))),
        ("--case", [*CASES, SERVE_CASE]),
    ):
        add(flag, nargs="+", choices=choices, default=choices, help="default: all")
    add("--rounds", type=positive, default=1, help="the least for a case; each gives two pairs")
    add("--seconds", type=positive, default=20, help="a case takes more rounds while they fit")
    add("--resume", action="store_true", help="skip what the results already hold")
    add("--search-again", action="store_true", help="ignore llama.cpp's remembered settings")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m bench", description="Measures shoal.")
    actions = parser.add_subparsers(dest="action", required=True)
    for name, purpose, add_options, act in (
        ("run", "compare with llama.cpp, and print tables", _add_comparison_options, _compare),
        ("prepare", "only write the comparison's model files", _add_comparison_options, _compare),
        ("report", "only print the comparison's saved results", _add_comparison_options, _compare),
        ("cluster", "measure failover and the coordinator", cluster.add_options, cluster.act),
        ("kv", "measure the KV store and migration", kv.add_options, kv.act),
        ("parallel", "measure groups of workers", parallel.add_options, parallel.act),
        ("moe", "measure a mixture of experts", moe.add_options, moe.act),
        ("quality", "compare quantisers by KL divergence", quality.add_options, quality.act),
        ("quant", "measure quantised checkpoints and KV", quant.add_options, quant.act),
    ):
        action = actions.add_parser(name, help=purpose)
        _add_common_options(action)
        add_options(action)
        action.set_defaults(act=act)
    return parser


def _compare(options: argparse.Namespace) -> None:
    results_path = options.results or options.work / "results.json"
    if options.action == "report":
        print(markdown(Results.load(results_path)))
        return
    session = Session(
        Plan(
            work=options.work,
            results_path=results_path,
            build=options.build,
            peer_builds=dict(options.peer),
            threads=options.threads,
            shapes=[SHAPES[name] for name in options.shape],
            types=options.type,
            cases=options.case,
            min_rounds=options.rounds,
            seconds_per_case=options.seconds,
            resume=options.resume,
            search_again=options.search_again,
        )
    )
    if options.action == "prepare":
        session.prepare()
    else:
        print(markdown(session.measure()))


def main() -> int:
    parser = _parser()
    options = parser.parse_args()
    if options.action in ("run", "prepare") and not options.peer:
        parser.error("name at least one build of llama.cpp with --peer NAME=FOLDER")
    for name in [name for name in os.environ if name.startswith(("SHOAL_", "LLAMA_ARG_"))]:
        del os.environ[name]  # They would change the engines' settings unseen.
    try:
        options.act(options)
    except (BenchError, OSError) as error:
        print(f"bench: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        hint = (
            "; --resume goes on from the last whole case"
            if options.action in ("run", "quant")
            else ""
        )
        print(f"bench: interrupted{hint}", file=sys.stderr)
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())
