"""`kgraph attention`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option


def attention(
    batch: int,
    heads: int,
    length: Annotated[int, Argument(help="Queries in each sequence.")],
    dim: Annotated[int, Argument(help="The head dimension.")],
    kv_heads: Annotated[int | None, Option(help="Key and value heads, if fewer.")] = None,
    kv_length: Annotated[int | None, Option(help="Keys in each sequence, if not as many as queries.")] = None,
    dtype: Annotated[str, Option(help="fp16, bf16 or fp32.")] = "bf16",
    mask: Annotated[str, Option(help="no_mask, top_left, bottom_right or window_generic.")] = "no_mask",
    causal: Annotated[bool, Option("--causal", help="The same as --mask top_left.")] = False,
    window: Annotated[tuple[int, int], Option(help="With a mask: LEFT RIGHT; -1 is open.")] = (-1, 0),
    num_splits: Annotated[int, Option(help="Split the keys this many ways; 0 chooses.")] = 1,
    backward: Annotated[bool, Option("--backward", help="Plan the backward pass, without running it.")] = False,
    target: Annotated[str | None, Option(help="The hardware to plan for.")] = None,
    save: Annotated[Path | None, Option(help="Write the plan to this file, for check, analyze and emit.")] = None,
    run: Annotated[bool, Option(help="With --no-run, only plan.")] = True,
    as_json: Annotated[bool, Option("--json", help="Print the report as JSON.")] = False,
) -> None:
    """Plan attention, run it on the GPU or else in the simulator, and check it against a reference."""
    import kgraph as kg
    from kgraph.cli.trial import report, try_attention

    masked = "top_left" if causal else "window_generic" if mask == "no_mask" and window != (-1, 0) else mask
    fields: dict[str, Any] = {"api_family": "bwd" if backward else "fwd" if num_splits == 1 else "fwd_splitkv"}
    fields |= {"data_type": dtype, "batch": batch, "nhead_q": heads, "nhead_k": heads if kv_heads is None else kv_heads}
    fields |= {"seqlen_q": length, "seqlen_k": length if kv_length is None else kv_length, "hdim_q": dim, "hdim_v": dim}
    fields |= {
        "mask_type": masked,
        "window_size_left": window[0],
        "window_size_right": window[1],
        "num_splits": num_splits,
    }
    problem = kg.Attention(**fields)
    plan = kg.plan(problem, target)
    if save:
        kg.save(plan, save)
    heading = f"attention {batch} x {heads}/{problem.nhead_k} x {length}/{problem.seqlen_k} x {dim}, {dtype}, {masked}"
    report(
        fields, heading, plan, try_attention(problem, plan) if run and plan.is_valid and not backward else None, as_json
    )
