"""Run one of CPython's own suites for executors against `gpuhop.Executor`. The argument is the suite's name."""

import sys
import unittest

import test_concurrent_futures as cpython

import gpuhop

# These start an interpreter that imports a pool from `concurrent.futures`, or use what only those pools have.
NOT_APPLICABLE = {
    "test_interpreter_shutdown",
    "test_submit_after_interpreter_shutdown",
    "test_hang_gh83386",
    "test_hang_gh94440",
    "test_hang_issue39205",
    "test_max_workers_negative",
    # It counts on a call having begun by the time that `submit` has returned, which a job's runner cannot promise.
    "test_cancel_futures",
}


class Mixin(cpython.ExecutorMixin):
    @staticmethod
    def executor_type(max_workers, **keywords):
        return gpuhop.Executor(slots=max_workers, **keywords)

    def setUp(self):
        super().setUp()
        if not self.executor_kwargs:  # Some of the tests time their calls, so every worker is started first.
            list(self.executor.map(cpython.time.sleep, [0.2] * self.worker_count))


cpython.support.verbose = 0
suite = type("Suite", (getattr(cpython, sys.argv[1]), Mixin, unittest.TestCase), {})
names = [name for name in unittest.defaultTestLoader.getTestCaseNames(suite) if name not in NOT_APPLICABLE]
result = unittest.TextTestRunner().run(unittest.TestSuite(map(suite, names)))
print(result.testsRun - len(result.skipped))
sys.exit(not result.wasSuccessful())
