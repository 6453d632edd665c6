#!/usr/bin/env python3
"""llama.cpp behind Particle's `bench` and `logits` commands, so that an experiment can use it as an arm.

    command = "python3 llama_cpp_arm.py {args} --flash-attention off"

It feeds the same token IDs as every other arm, and computes the full logits at each step.
It needs `pip install llama-cpp-python`, which compiles llama.cpp for this processor.
"""

import argparse
import ctypes
import json
import os
import resource
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import llama_cpp as llama

SIMD_FEATURES = ("AVX2", "AVX512", "NEON")
SEQUENCE_OFFSET = 509
KV_TYPES = {"f16": llama.GGML_TYPE_F16, "f32": llama.GGML_TYPE_F32, "q8_0": llama.GGML_TYPE_Q8_0}


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def disk_counters() -> dict[str, int]:
    """This process's totals, under the names of Particle's own metrics. Only Linux counts the bytes."""
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return {"major_faults": usage.ru_majflt} | ({"disk_bytes": 512 * usage.ru_inblock} if sys.platform == "linux" else {})


def parse_arguments() -> tuple[argparse.Namespace, list[str]]:
    """The options, and the settings inherited from a Particle baseline that mean nothing here."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False)
    parser.add_argument("command", choices=["bench", "logits"])
    parser.add_argument("--model", required=True)
    parser.add_argument("--tokens", type=Path, required=True)
    parser.add_argument("--prompt-tokens", type=int, required=True)
    parser.add_argument("--decode-tokens", type=int, required=True)
    parser.add_argument("--sequences", type=int, default=1)
    parser.add_argument("--json", action="store_true", help="accepted for symmetry: the output is always JSON")
    parser.add_argument("--out", type=Path, help="where `logits` writes")
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--kv-type", choices=KV_TYPES, default="f16")
    parser.add_argument("--flash-attention", choices=["auto", "on", "off"], default="auto")
    parser.add_argument("--repack", choices=["on", "off"], default="on", help="off for a model larger than memory")
    parser.add_argument("--ubatch", type=int, default=512, help="prompt tokens that go through the layers together")
    parser.add_argument("--gpu-layers", type=int, default=0)
    options, ignored = parser.parse_known_args()
    if options.command == "logits" and options.out is None:
        parser.error("`logits` needs --out")
    return options, ignored


class Runner:
    """One model and its sequences."""

    def __init__(self, options: argparse.Namespace) -> None:
        loading = llama.llama_model_default_params()
        loading.use_extra_bufts = options.repack == "on"
        loading.n_gpu_layers = options.gpu_layers
        model = llama.llama_model_load_from_file(os.fsencode(options.model), loading)
        if not model:
            sys.exit(f"llama.cpp cannot load {options.model}")
        running = llama.llama_context_default_params()
        running.n_ctx = options.sequences * (options.prompt_tokens + options.decode_tokens + 1)
        running.n_batch = options.sequences * options.prompt_tokens
        running.n_seq_max = options.sequences
        running.n_ubatch = options.ubatch
        running.n_threads = running.n_threads_batch = options.threads
        running.type_k = running.type_v = KV_TYPES[options.kv_type]
        running.flash_attn_type = {
            "auto": llama.LLAMA_FLASH_ATTN_TYPE_AUTO,
            "on": llama.LLAMA_FLASH_ATTN_TYPE_ENABLED,
            "off": llama.LLAMA_FLASH_ATTN_TYPE_DISABLED,
        }[options.flash_attention]
        context = llama.llama_init_from_model(model, running)
        if not context:
            sys.exit("llama.cpp cannot make a context with these options")
        vocabulary = llama.llama_model_get_vocab(model)
        assert vocabulary is not None
        self.context = context
        self.batch = llama.llama_batch_init(running.n_batch, 0, 1)
        self.position = 0
        self.last_row = 0
        self.row_bytes = ctypes.sizeof(ctypes.c_float) * llama.llama_vocab_n_tokens(vocabulary)

    def feed(self, sequences: list[list[int]]) -> float:
        """Appends as many tokens to each sequence. Returns the seconds until their last logits are ready."""
        length = len(sequences[0])
        self.batch.n_tokens = len(sequences) * length
        for sequence, ids in enumerate(sequences):
            for offset, token in enumerate(ids):
                row = sequence * length + offset
                self.batch.token[row] = token
                self.batch.pos[row] = self.position + offset
                self.batch.n_seq_id[row] = 1
                self.batch.seq_id[row][0] = sequence
                self.batch.logits[row] = offset == length - 1
        self.position += length
        self.last_row = length - 1
        start = time.perf_counter()
        if llama.llama_decode(self.context, self.batch) != 0:
            sys.exit("llama.cpp could not run the tokens")
        llama.llama_synchronize(self.context)
        return time.perf_counter() - start

    def logits(self) -> bytes:
        """Those of the first sequence."""
        return ctypes.string_at(llama.llama_get_logits_ith(self.context, self.last_row), self.row_bytes)


def batches(options: argparse.Namespace) -> Iterator[list[list[int]]]:
    """The prompts, then each decode step."""
    ids = [int(word) for word in options.tokens.read_text(encoding="utf-8-sig").split()]
    prompt, end = options.prompt_tokens, options.prompt_tokens + options.decode_tokens
    if not 0 < prompt <= end <= len(ids):
        sys.exit(f"{options.tokens} holds {len(ids)} IDs, and {prompt} + {options.decode_tokens} were asked for")
    for places in [range(prompt), *(range(at, at + 1) for at in range(prompt, end))]:
        yield [[ids[(SEQUENCE_OFFSET * j + at) % len(ids)] for at in places] for j in range(options.sequences)]


def main() -> None:
    options, ignored = parse_arguments()
    llama.llama_backend_init()
    start = time.perf_counter()
    runner = Runner(options)
    load_s = time.perf_counter() - start

    if options.command == "logits":
        with options.out.open("wb") as out:
            for batch in batches(options):
                runner.feed(batch)
                out.write(runner.logits())
        return

    prompt, *steps = batches(options)
    loaded = disk_counters()
    prefill_s = runner.feed(prompt)
    prompted = disk_counters()
    step_s = [runner.feed(step) for step in steps]
    decoded = disk_counters()
    features = llama.llama_print_system_info().decode()
    names = ("threads", "kv_type", "flash_attention", "repack", "ubatch", "gpu_layers")
    result = {
        "load_s": load_s,
        "prefill_tps": options.sequences * options.prompt_tokens / prefill_s,
        "decode_tps": options.sequences * len(step_s) / sum(step_s) if step_s else None,
        "step_s": step_s,
        "prefill": {name: prompted[name] - loaded[name] for name in loaded},
        "decode": {name: decoded[name] - prompted[name] for name in loaded},
        "simd": any(f"{feature} = 1" in features for feature in SIMD_FEATURES),
        "version": f"llama-cpp-python {llama.__version__}",
        "features": features,
        "settings": {name.replace("_", "-"): getattr(options, name) for name in names},
        "ignored": ignored,
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
