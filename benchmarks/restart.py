"""The time to the first token of a long prompt in a new process, without and with the prompt cache.

python benchmarks/restart.py MODEL [--tokens N] [--rounds N]
"""

import argparse
import statistics
import subprocess
import sys
import uuid

IN_NEW_PROCESS = """
import sys, time, bitmill
name, tokens, gigabytes, salt = sys.argv[1:]
model = bitmill.load(name, prompt_cache_gb=float(gigabytes))
prompt = [100 + index * 7919 % 9000 for index in range(int(tokens))]
started = time.perf_counter()
done = model.complete(prompt, max_tokens=1, temperature=0, logprobs=True, ignore_eos=True, cache_salt=salt)
print(time.perf_counter() - started, done.token_ids, done.logprobs)
"""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--tokens", type=int, default=4000)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    salt = uuid.uuid4().hex

    def run(gigabytes):
        command = [sys.executable, "-c", IN_NEW_PROCESS, arguments.model, str(arguments.tokens), str(gigabytes), salt]
        seconds, result = subprocess.run(command, check=True, capture_output=True, text=True).stdout.split(" ", 1)
        return float(seconds), result

    _, expected = run(4)
    rounds = [(run(0), run(4)) for _ in range(arguments.rounds)]
    assert all(result == expected for pair in rounds for _, result in pair)
    afresh, kept = (statistics.median(seconds for seconds, _ in column) for column in zip(*rounds, strict=True))
    print(f"Afresh {afresh:.2f} s, from the prompt cache {kept:.2f} s: {afresh / kept:.0f}x, with the same bits")


if __name__ == "__main__":
    main()
