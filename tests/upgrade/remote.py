"""A process of one version that runs functions for a test. Those may use only what the release made public."""

import pickle
import subprocess
import sys
import traceback

from tests.upgrade import versions


class Remote:
    def __init__(self, version):
        self._version = version
        self._process = versions.start(version, __name__, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._unanswered = 0

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with self._process:
            self._process.kill()

    def send(self, function, *arguments):
        """Start a function. Only the last one's result can be had, since a failed test may leave others."""
        self._unanswered += 1
        pickle.dump((function, arguments), self._process.stdin)
        self._process.stdin.flush()

    def result(self):
        while self._unanswered:
            value, failure = pickle.load(self._process.stdout)
            self._unanswered -= 1
        assert failure is None, f"in the {self._version} client: {failure}"
        return value

    def run(self, function, *arguments):
        self.send(function, *arguments)
        return self.result()


def serve():
    answers, sys.stdout = sys.stdout.buffer, sys.stderr
    while sys.stdin.buffer.peek():
        function, arguments = pickle.load(sys.stdin.buffer)
        try:
            answer = function(*arguments), None
        except Exception:
            answer = None, traceback.format_exc()
        pickle.dump(answer, answers)
        answers.flush()


if __name__ == "__main__":
    serve()
