import os
import signal
import subprocess
import sys
import threading
import time
from itertools import count, islice

import psutil
import pytest

from draftline.errors import RunError
from draftline.system.workers import map_in_workers


def test_results_keep_their_order_and_few_items_are_read_ahead():
    items = count()
    results = map_in_workers(str, items, [{}, {}])
    assert list(islice(results, 50)) == [str(number) for number in range(50)]
    results.close()
    assert next(items) < 60


def test_each_worker_has_its_environment_also_when_started_from_a_thread():
    seen = []
    environments = [{"SEAT": "left"}, {"SEAT": "right"}]
    thread = threading.Thread(target=lambda: seen.extend(map_in_workers(os.getenv, ["SEAT"] * 200, environments)))
    thread.start()
    thread.join()
    assert set(seen) == {"left", "right"}


@pytest.mark.parametrize(("function", "item", "cause"), [(int, "x", "invalid literal"), (os._exit, 3, "status 3")])
def test_a_workers_failure_is_reported(function, item, cause):
    with pytest.raises(RunError, match=cause):
        list(map_in_workers(function, [item], [{}]))


def test_what_a_worker_prints_does_not_spoil_its_result():
    assert list(map_in_workers(os.system, ["echo noise"], [{}])) == [0]


def test_a_busy_worker_dies_with_a_script_that_has_no_main_guard(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import time\nfrom draftline.system.workers import map_in_workers\n"
        "for _ in map_in_workers(time.sleep, [0, 600], [{}]):\n    print('busy', flush=True)\n"
    )
    with subprocess.Popen([sys.executable, script], stdout=subprocess.PIPE) as parent:
        assert parent.stdout.readline() == b"busy\n"
        (worker,) = psutil.Process(parent.pid).children()
        parent.send_signal(signal.SIGKILL)
    with pytest.raises(psutil.NoSuchProcess):
        for _ in range(600):
            if worker.status() == psutil.STATUS_ZOMBIE:  # in a container, nobody may be there to collect it
                raise psutil.NoSuchProcess(worker.pid)
            time.sleep(0.1)


def test_tokenising_needs_no_pytorch():
    code = "import sys, draftline.data.tokenise, transformers.utils.chat_template_utils; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code]) == b"False\n"
