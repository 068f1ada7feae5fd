"""Run folders with made-up figures, for the report to read."""

import json
from pathlib import Path


def output(name, first, *steps, **extra):
    """Each step is (its pieces, the refused guess or None). A piece's id is the sum of its bytes."""
    pieces, guesses = [first, *(piece for kept, _ in steps for piece in kept)], [guess for _, guess in steps]
    return {
        "name": name,
        "loop": False,
        "finish_reason": "stop",
        "token_ids": [sum(piece.encode()) for piece in pieces],
        "step_lengths": [len(kept) for kept, _ in steps],
        "refused_ids": [guess and sum(guess.encode()) for guess in guesses],
        "pieces": pieces,
        "refused_pieces": guesses,
    } | extra


OUTPUTS = [
    output("good", "A", ([" b", " c", " d", " e"], None), ([" f", " cat"], " dog")),
    output("bad", "B", ([" cat"], " dog"), ([" 1"], " 2"), ([" cat", " cat"], " dog"), prompt="Name pets."),
    output("looping", "C", ([" x"], " y"), loop=True),
]


def evaluation(outputs=OUTPUTS, **changes):
    speed = {"batch_size": 1, "prompts": 2, "speedup": 1.75, "end_to_end_speedup": 1.5}
    return {
        "format_version": 1,
        "target": "./absent",
        "device": "cpu",
        "dtype": "float32",
        "block_size": 4,
        "acceptance_length": 2.0,
        "acceptance_interval": [1.25, 3.0],
        "acceptance_by_position": [0.6, 0.2, 0.2],
        "acceptance_length_with_loops": 1.83,
        "speedup": 1.75,
        "prompts": 3,
        "loops": 1,
        "identical": 3,
        "speeds": [speed | {"plain": {"tokens_per_second": 40}, "speculative": {"tokens_per_second": 70}}],
        "differences": [],
        "outputs": outputs,
    } | changes


def training(**train):
    return {"format_version": 1, "made_with": {"seed": 0, "train": {"steps": 20} | train}, "groups": []}


METRICS = '{"format_version": 1}\n{"step": 10, "loss": 8.0}\n{"step": 20, "loss": 2.0, "acceptance_length": 1.5}\n'
BENCH = {
    "format_version": 1,
    "device": "Some GPU",
    "suites": {
        "ladder": [
            {"rung": rung, "batch": batch, "tokens_per_second": speed / batch, "step_ms": 3.5}
            for rung, speed in [("plain", 800), ("drafted", 3200)]
            for batch in (1, 8)
        ],
        "memory": [{"cache": "replay", "bytes": 1234567}, {"cache": "snapshots", "bytes": None, "sizes": [1, 2]}],
    },
}
FIDELITY = {"size": 0.45, "kl": 0.02, "agreement": 0.9}
QUANTIZATION = {
    "format_version": 1,
    "target": "./absent",
    "size": 0.45,
    "settings": {"max_size": 0.45},
    "layers": [
        {"index": index, "kind": kind, "format": format, "sensitivity": {"fp8": None, "nvfp4": 0.25}}
        for index, kind, format in [(0, "in_proj", "fp8"), (0, "down_proj", "nvfp4"), (1, "down_proj", "bf16")]
    ],
    "curve": [FIDELITY],
    "comparisons": [FIDELITY | {"name": "result", "text_similarity": None, "acceptance_length": None}],
}
FILES = {
    "eval.json": evaluation(),
    "metrics.jsonl": METRICS,
    "drafter/training.json": training(),
    "bench.json": BENCH,
    "quantization.json": QUANTIZATION,
}


def write_run(folder, files=FILES):
    for name, content in files.items():
        path = Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content if isinstance(content, str) else json.dumps(content))
    return Path(folder)


def write_comparison(folder, labels=("ngram", "ours"), sets=("maths", "code"), error=None):
    """Two drafters on two sets, of which the second is trained. With `error`, its second set failed."""
    rows, means = [], []
    for label, own, lengths in zip(labels, ("ngram", "ours"), ([1.25, 1.75], [4.0, 3.0])):
        named = zip((*sets, "mean"), ("maths", "code", None), [*lengths, sum(lengths) / 2], [1.25, 1.75, 1.5])
        for data, cell, length, base in named:
            row = {"drafter": label, "data": data, "temperature": 0.0}
            (rows if cell else means).append(row)
            if error and own == "ours" and cell != "maths":
                row["error"] = error
                continue
            row |= {"acceptance_length": length, "acceptance_low": length - 0.25, "acceptance_high": length + 0.25}
            row |= {"speedup": 0.8 * length, "lossless": True}
            if own == "ours":
                row |= {"difference": length - base, "difference_low": 1.0, "difference_high": 3.0}
            if cell:
                row["cells"] = [f"{own}/{cell}-t0"]
                write_run(Path(folder, *row["cells"]), {"eval.json": evaluation(acceptance_length=length)})
    content = {"format_version": 1, "target": "./absent", "device": "cpu", "dtype": "float32", "batch_size": 1}
    content |= {"temperatures": [0.0], "seeds": [0], "data": [{"label": data} for data in sets]}
    content |= {"drafters": [{"label": labels[0], "runs": []}, {"label": labels[1], "runs": ["ours"]}]}
    return write_run(folder, {"compare.json": content | {"rows": rows, "means": means}, "ours/metrics.jsonl": METRICS})
