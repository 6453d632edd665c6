#!/usr/bin/env python3
"""A server under a set of requests, behind Particle's `bench` command, so that an experiment can use it as an arm.

    command = "python3 server_arm.py {args} --particle {particle} --rate 2"
    command = "python3 server_arm.py {args} --llama-server llama-server --rate 2"

Each of the workload's sequences is one request. `decode_tps` is the tokens generated over the whole time, `prefill_tps`
the prompts' tokens over the sum of the times to a first token, and `step_s` the times between tokens.
"""

import argparse
import itertools
import json
import random
import shlex
import socket
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path

SEQUENCE_OFFSET = 509


@dataclass
class Request:
    at_s: float
    prompt_tokens: int
    max_tokens: int


@dataclass
class Reply:
    first_token_s: float
    between_tokens_s: list[float]
    tokens: int


def parse_arguments() -> tuple[argparse.Namespace, list[str]]:
    """The options, and the arm's settings, which only Particle takes."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False)
    parser.add_argument("command", choices=["bench"])
    parser.add_argument("--model", required=True)
    parser.add_argument("--tokens", type=Path, required=True)
    parser.add_argument("--prompt-tokens", type=int, required=True)
    parser.add_argument("--decode-tokens", type=int, required=True)
    parser.add_argument("--sequences", type=int, default=1)
    parser.add_argument("--threads")
    parser.add_argument("--json", "--greedy", action="store_true", help="accepted for symmetry: both always hold")
    server = parser.add_mutually_exclusive_group(required=True)
    server.add_argument("--particle", metavar="PROGRAM")
    server.add_argument("--llama-server", metavar="COMMAND", type=shlex.split, help="the program, with any options")
    arrivals = parser.add_mutually_exclusive_group()
    arrivals.add_argument("--rate", type=float, help="requests a second, at seeded random times; by default all at once")
    arrivals.add_argument("--requests", type=Path, help="a JSON list of objects: at_s, prompt_tokens and max_tokens")
    options, settings = parser.parse_known_args()
    if options.rate is not None and not options.rate > 0:
        parser.error("--rate must be above 0")
    return options, settings


def requests_of(options: argparse.Namespace) -> list[Request]:
    if options.requests:
        try:
            return [Request(**fields) for fields in json.loads(options.requests.read_text())]
        except (OSError, TypeError, ValueError) as error:
            sys.exit(f"{options.requests}: {error}")
    draws = random.Random(0)
    gaps = [draws.expovariate(options.rate) if options.rate else 0.0 for _ in range(options.sequences - 1)]
    # The prompt's pass gives the first token, and each decode step one more.
    times = itertools.accumulate(gaps, initial=0.0)
    return [Request(at_s, options.prompt_tokens, options.decode_tokens + 1) for at_s in times]


def server_command(options: argparse.Namespace, settings: list[str], requests: list[Request], port: int) -> list[str]:
    shared = ["--model", options.model, "--port", str(port), *(["--threads", options.threads] if options.threads else [])]
    if options.particle:
        return [options.particle, "serve", *shared, *settings]
    # llama-server divides its context evenly among its slots. The command's own options come last, and so hold.
    slots = min(len(requests), 64)
    longest = max(request.prompt_tokens + request.max_tokens for request in requests) + 1
    program, *own = options.llama_server
    return [program, *shared, "--parallel", str(slots), "--ctx-size", str(slots * longest), *own]


def await_health(server: subprocess.Popen[bytes], port: int) -> None:
    while server.poll() is None:
        with closing(HTTPConnection("127.0.0.1", port)) as connection:
            try:
                connection.request("GET", "/health")
                if connection.getresponse().status == 200:
                    return
            except ConnectionError:
                pass
        time.sleep(0.05)
    sys.exit(server.returncode or 1)


def send(request: Request, prompt: list[int], start: float, port: int) -> Reply:
    due = start + request.at_s
    time.sleep(max(0.0, due - time.perf_counter()))
    body = {"prompt": prompt, "max_tokens": request.max_tokens, "temperature": 0, "ignore_eos": True, "stream": True}
    times: list[float] = []
    tokens = 0
    with closing(HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("POST", "/v1/completions", json.dumps(body | {"stream_options": {"include_usage": True}}))
        response = connection.getresponse()
        if response.status != 200:
            sys.exit(f"the server answered {response.status}: {response.read().decode()}")
        for line in response:
            chunk = json.loads(line.removeprefix(b"data:")) if line.startswith(b"data: {") else {}
            if any(choice["text"] or not times for choice in chunk.get("choices", [])):
                times.append(time.perf_counter())
            tokens = (chunk.get("usage") or {}).get("completion_tokens", tokens)
    if tokens != request.max_tokens:
        sys.exit(f"the server gave {tokens} of {request.max_tokens} tokens")
    return Reply(times[0] - due, [later - earlier for earlier, later in itertools.pairwise(times)], tokens)


def play(requests: list[Request], ids: list[int], port: int) -> dict[str, object]:
    def prompt(index: int, length: int) -> list[int]:
        return [ids[(SEQUENCE_OFFSET * index + at) % len(ids)] for at in range(length)]

    prompts = [prompt(index, request.prompt_tokens) for index, request in enumerate(requests)]
    start = time.perf_counter()
    with ThreadPoolExecutor(len(requests)) as clients:
        replies = list(clients.map(send, requests, prompts, itertools.repeat(start), itertools.repeat(port)))
    seconds = time.perf_counter() - start
    first_token_s = [reply.first_token_s for reply in replies]
    return {
        "prefill_tps": sum(map(len, prompts)) / sum(first_token_s),
        "decode_tps": sum(reply.tokens for reply in replies) / seconds,
        "step_s": [gap for reply in replies for gap in reply.between_tokens_s],
        "first_token_s": first_token_s,
        "median_first_token_s": statistics.median(first_token_s),
        "requests_per_s": len(requests) / seconds,
    }


def main() -> None:
    options, settings = parse_arguments()
    requests = requests_of(options)
    if not requests:
        sys.exit("there are no requests")
    ids = [int(word) for word in options.tokens.read_text().split()]
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    start = time.perf_counter()
    with subprocess.Popen(server_command(options, settings, requests, port), stdout=sys.stderr) as server:
        try:
            await_health(server, port)
            print(json.dumps({"load_s": time.perf_counter() - start} | play(requests, ids, port)))
        finally:
            server.kill()


if __name__ == "__main__":
    main()
