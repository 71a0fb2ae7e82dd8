# Owner(s): ["module: inductor"]

import io
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

from thread_test_utils import (
    ThreadTestCase,
)


class WorkerShutdownTests(ThreadTestCase):
    def test_pool_has_stopped_before_its_process_exits(self):
        from torch._inductor.compile_worker import subproc_pool

        if not hasattr(subproc_pool, "SubprocKind"):
            self.skipTest("the pool is never restarted")
        main = subproc_pool.SubprocMain(
            subproc_pool.SubprocPickler(),
            subproc_pool.SubprocKind.FORK,
            1,
            io.BytesIO(),
            io.BytesIO(),
        )
        pool = main.pool = ProcessPoolExecutor(1)
        with mock.patch.object(pool, "shutdown", wraps=pool.shutdown) as shutdown:
            main.main()  # Its input ends at once, as when the user's process exits.
        self.assertTrue(shutdown.call_args.kwargs.get("wait", True), "did not wait")


if __name__ == "__main__":
    from torch._dynamo.test_case import run_tests

    run_tests()
