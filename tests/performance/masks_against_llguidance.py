"""Times masks on one thread, beside llguidance's if that package is installed.

python -m tests.performance.masks_against_llguidance TOKENIZER_JSON END_TOKEN
"""

import importlib.util
import json
import random
import sys
import time

import numpy as np

from tests.harness import MINIATURES, driver, execute
from tests.launcher.grammar.schemas import CASES, STRING, strict, typed

WORDS = (MINIATURES / "corpus.txt").read_text().split()


def extraction(summary):
    """One schema with 300 answers, as in a labelling job."""
    generator = random.Random(0)

    def words(most):
        return " ".join(generator.choices(WORDS, k=generator.randint(1, most)))

    entity = strict(name=STRING, kind={"enum": ["person", "place", "thing"]})
    schema = strict(
        summary=summary,
        entities=typed("array", items=entity, maxItems=8),
        score=typed("number", minimum=0, maximum=1),
    )
    values = [
        {
            "summary": words(40)[:300],
            "entities": [{"name": words(3), "kind": "place"}] * generator.randint(0, 4),
            "score": round(generator.random(), 2),
        }
        for _ in range(300)
    ]
    return [(schema, values)]


def lines_of(workload):
    return [
        {"schema": schema, "texts": [json.dumps(value, ensure_ascii=False) for value in values]}
        for schema, values in workload
    ]


def ours(path, end, lines):
    text = "".join(json.dumps(line) + "\n" for line in lines)
    output = execute(driver("grammar"), path, end, 256 << 20, stdin=text).stdout
    answers = [json.loads(line) for line in output.splitlines()]
    masks = [seconds for answer in answers for seconds in answer["mask_seconds"]]
    return [answer["compile_seconds"] for answer in answers if "error" not in answer], masks


def theirs(path, end, lines):
    import llguidance
    from tokenizers import Tokenizer

    encoder = Tokenizer.from_file(path)
    tokenizer = llguidance.LLTokenizer(path, eos_token=encoder.token_to_id(end))
    mask = np.zeros((tokenizer.vocab_size + 31) // 32, np.int32)
    compiles, masks = [], []
    for line in lines:
        start = time.perf_counter()
        grammar = json.dumps({"grammars": [{"json_schema": line["schema"]}]})
        compiled = llguidance.LLMatcher(tokenizer, grammar, log_level=0)
        if compiled.is_error():
            continue
        compiles.append(time.perf_counter() - start)
        for text in line["texts"]:
            compiled.reset()
            for token in encoder.encode(text, add_special_tokens=False).ids:
                start = time.perf_counter()
                compiled.unsafe_compute_mask_ptr(mask.ctypes.data, mask.nbytes)
                compiled.consume_token(token)
                masks.append(time.perf_counter() - start)
    return compiles, masks


def main(path, end):
    workloads = {
        "one schema": extraction(STRING),
        "with maxLength 300": extraction(typed("string", maxLength=300)),
        "50 schemas, once each": [(schema, [value]) for schema, value in CASES],
    }
    matchers = {"lockstep": ours}
    if importlib.util.find_spec("llguidance"):
        matchers["llguidance"] = theirs
    print("| workload | matcher | compiled | mean ms | masks | mean µs | median | p99 | most |")
    for title, workload in workloads.items():
        for name, matcher in matchers.items():
            compiles, masks = matcher(path, end, lines_of(workload))
            spread = [np.mean(masks), *np.percentile(masks, [50, 99, 100])]
            cells = [title, name, len(compiles), f"{1e3 * np.mean(compiles):.1f}", len(masks)]
            print("|", " | ".join(map(str, cells + [f"{1e6 * s:.2f}" for s in spread])), "|")


if __name__ == "__main__":
    main(*sys.argv[1:])
