"""Runs the tests that ship with torch on two Gloo ranks: python torch_suite.py PATTERN

Prints a JSON object with each test's outcome. Ranks are forked, to spare each the import of torch.
"""

import json
import multiprocessing
import os
import re
import sys
import tempfile
import unittest

os.environ.update(BACKEND="gloo", WORLD_SIZE="2", TEMP_DIR=tempfile.gettempdir())

from torch.testing._internal.distributed.distributed_test import DistributedTest, TestDistBackend


class Suite(TestDistBackend, DistributedTest._DistTestBase):
    def setUp(self):
        super().setUp()
        self._start_processes(multiprocessing.get_context("fork").Process)


def outcome(name):
    result = unittest.TestResult()
    unittest.TestSuite([Suite(name)]).run(result)
    problems = [text[-1500:] for _, text in result.errors + result.failures]
    return problems[0] if problems else "skipped" if result.skipped else "passed"


if __name__ == "__main__":
    names = [
        name
        for name in unittest.TestLoader().getTestCaseNames(Suite)
        if re.search(sys.argv[1], name)
    ]
    print("\noutcomes:", json.dumps({name: outcome(name) for name in names}))
