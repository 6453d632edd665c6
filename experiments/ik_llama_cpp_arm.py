#!/usr/bin/env python3
"""ik_llama.cpp's `llama-bench` as an experiment's arm. It takes other options than llama.cpp's own.

    command = "python3 ik_llama_cpp_arm.py {model} {prompt-tokens} {decode-tokens} -fa 1 -rtr 1"

Further options go to the program, which is `ik-llama-bench` on the PATH. It picks its own random tokens.
"""

import argparse
import json
import subprocess
import sys


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("prompt_tokens", type=int)
    parser.add_argument("decode_tokens", type=int)
    parser.add_argument("options", nargs=argparse.REMAINDER)
    given = parser.parse_args()
    prompt, decode = given.prompt_tokens, given.decode_tokens
    # `-p` times the prompt, and `-gp` the decode steps after it.
    tests = f"-p {prompt} -n 0" + (f" -gp {prompt},{decode}" if decode else "")
    command = ["ik-llama-bench", "-m", given.model, *tests.split(), "-r", "1", "-o", "json", *given.options]
    try:
        results = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    except (OSError, subprocess.CalledProcessError) as cause:
        sys.exit(f"cannot run ik-llama-bench: {cause}")
    if len(results) != (2 if decode else 1):
        sys.exit("ik-llama-bench ran several tests: give each of its options one value")
    result = {
        "prefill_tps": results[0]["avg_ts"],
        "decode_tps": results[1]["avg_ts"] if decode else None,
        "version": f"ik_llama.cpp {results[0]['build_commit']}",
        "settings": {"threads": results[0]["n_threads"]},
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
