"""What `kgraph select` reads and prints."""

from __future__ import annotations

import json
import re
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from kgraph.cli.logs import Questions, first_places, read_log
from kgraph.cli.nearest import kernels_beside, lines_of
from kgraph.errors import ArgumentError
from kgraph.planning.gemm import Gemm
from kgraph.planning.selection import Explanation, Hardware, load_tensile
from kgraph.planning.selection.query import Query, processor_name
from kgraph.planning.selection.tensile.bench_lines import read_bench_lines
from kgraph.planning.selection.tensile.coverage import coverage

_PRODUCTS = {
    "mi210": ("gfx90a", 104, False),
    "mi250": ("gfx90a", 104, False),
    "mi250x": ("gfx90a", 110, False),
    "mi300a": ("gfx942", 228, True),
    "mi300x": ("gfx942", 304, False),
    "mi325x": ("gfx942", 304, False),
    "mi355x": ("gfx950", 256, False),
}


def hardware_named(gpu: str, cu_count: int | None, is_apu: bool) -> Hardware:
    processor, count, apu = _PRODUCTS.get(processor_name(gpu), (gpu, None, False))
    if not processor_name(processor).startswith("gfx") or not (count := cu_count or count):
        raise ArgumentError(
            f"--gpu takes one of {', '.join(_PRODUCTS)}, or a processor such as gfx942 along with --cu-count; not {gpu}"
        )
    return Hardware(processor, count, is_apu or apu)


def questions(words: Sequence[str], options: dict[str, Any]) -> Questions[Gemm]:
    if all(re.fullmatch("[0-9]{1,19}", word) for word in words):
        trans = options.pop("trans", "NN").upper()
        if len(words) != 3:
            raise ArgumentError(f"the sizes are M N K, not {' '.join(words)}")
        if not re.fullmatch("[NTC]{2}", trans):
            raise ArgumentError(f"--trans is NN, NT, TN or TT, not {trans}")
        m, n, k = map(int, words)
        return Questions({Gemm.from_blas(trans[0], trans[1], m, n, k, **options): []})
    asked, others = Questions[Gemm](), 0
    unknown: dict[str, None] = {}
    for word in words:
        is_line = re.search(r"-bench\S*\s+-", word)
        origin, text = ("", word) if is_line else read_log(word, "three whole sizes, a bench line in quotes, or a log")
        for line in read_bench_lines(text.splitlines()):
            asked.add(f"{origin}line {line.number}", [line.problem] if line.problem else [], line.error)
            others += not (line.problem or line.error)
            unknown |= dict.fromkeys(line.unknown_flags)
    if options:
        raise ArgumentError(f"--{next(iter(options)).replace('_', '-')} goes with sizes; a bench line states its own")
    if not (asked.problems or asked.errors):
        raise ArgumentError(
            "found no rocblas-bench or hipblaslt-bench line for a GEMM; "
            "ROCBLAS_LAYER=2 and HIPBLASLT_LOG_MASK=32 make the libraries log them"
        )
    asked.notes += [f"passed over {others} call(s) of functions other than GEMM"] * bool(others)
    asked.notes += [f"ignored flags that kgraph does not know: {', '.join(unknown)}"] * bool(unknown)
    return asked


def report(
    asked: Questions[Gemm],
    logic: Sequence[Path],
    hardware: Hardware,
    skip_unsupported: bool,
    as_json: bool,
    tile: tuple[int, int, int] | None,
) -> None:
    with warnings.catch_warnings(record=True) as skipped:
        library = load_tensile(logic, skip_unsupported=skip_unsupported)
    answers = [
        _answer(problem, hardware, library.explain(problem, hardware), places, tile)
        for problem, places in asked.problems.items()
    ]
    if as_json:
        print(json.dumps({"hardware": vars(hardware), "answers": answers, "errors": asked.errors}, indent=2))
    elif answers:
        print("\n\n".join("\n".join(_lines(answer, hardware)) for answer in answers))
    asked.notes[:0] = [str(warning.message) for warning in skipped]
    asked.print_remarks()


def _answer(
    problem: Gemm, hardware: Hardware, explanation: Explanation, places: list[str], tile: tuple[int, int, int] | None
) -> dict[str, Any]:
    query = Query(problem, hardware)
    shown = ("m", "n", "k", "batch", "trans_a", "trans_b", "a_type", "b_type", "out_type")
    answer: dict[str, Any] = {"problem": {name: getattr(query, name) for name in shown}, "lines": places}
    answer |= dict.fromkeys(("solution", "match", "coverage", "kgraph"))
    solution, match = explanation.solution, explanation.match
    if solution and match:
        fit = coverage(solution, query)
        answer["solution"] = {"name": solution.name, "file": solution.file, "position": solution.position}
        answer["match"] = match._asdict() | {"row": match.row.sizes, "speed": match.row.speed}
        answer["coverage"] = fit and fit._asdict()
        answer["kgraph"] = kernels_beside(solution, problem, hardware, tile)
    return answer | {"path": str(explanation).splitlines()}


def _lines(answer: dict[str, Any], hardware: Hardware) -> Iterator[str]:
    problem, places, solution, match, fit = (
        answer[key] for key in ("problem", "lines", "solution", "match", "coverage")
    )
    sizes = "{m} x {n} x {k}, batch {batch}".format_map(problem)
    types = "/".join(dict.fromkeys(problem[f"{tensor}_type"] for tensor in ("a", "b", "out")))
    yield f"GEMM {'NT'[problem['trans_a']]}{'NT'[problem['trans_b']]} {sizes}, {types}, on {hardware}"
    if places:
        yield f"  asked at     {first_places(places)}"
    if solution:
        yield f"  solution     {solution['position']} of {solution['file']}"
        yield f"  name         {solution['name'] or '(none in the file)'}"
        row = "{} x {} x {}, batch {}".format(*(match["row"][axis] for axis in (0, 1, 3, 2)))
        nearness = "exact" if match["exact"] else f"at distance {match['distance']:g}"
        row = f"the range {list(match['row'])}" if match["measure"] == "range" else f"{row}: {nearness}"
        yield f"  matched row  {row} ({match['measure']}), recorded speed {match['speed']:g}"
    else:
        yield "  solution     none"
    if fit:
        yield f"  tile         {' x '.join(map(str, fit['tile']))}" + f", K split {fit['splits']} ways" * (
            fit["splits"] > 1
        )
        yield f"  tile waste   {fit['tile_waste']:.1%} of {fit['tiles']} tile(s)"
        if fit["rounds"]:
            rounds = f"{fit['workgroups']} workgroup(s) in {fit['rounds']} round(s), at one for each CU"
            yield f"  last round   {fit['last_round_fill']:.1%} full: {rounds}"
        else:
            yield "  last round   none: Stream-K shares the work out evenly"
    if answer["kgraph"]:
        yield from lines_of(answer["kgraph"])
    yield "  why"
    yield textwrap.indent("\n".join(answer["path"][:-1]), "    ")
