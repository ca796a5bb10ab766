"""What lies behind the stand-in executable: a vLLM whose answers, counters and clock are scripted."""

import json
import threading
from collections import Counter, defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.engine.stand_in import StandIn


class SimulatedVllm(ThreadingHTTPServer):
    """Every answer is `answer`. `rounds(config)` gives the tokens of each step, under a --speculative-config.

    `step_seconds(config, concurrency)` is the time of a step. It is also the clock of the passes.
    """

    request_queue_size = 128

    def __init__(self, folder, answer, concurrencies):
        super().__init__(("127.0.0.1", 0), Handler)
        self.stand_in = StandIn(folder, f"http://127.0.0.1:{self.server_port}")
        self.answer = answer
        self.concurrencies = concurrencies
        self.version = "0.26.0"
        self.rounds = lambda config: [1] * (len(answer) - 1)
        self.step_seconds = lambda config, concurrency: 1.0
        self.status = lambda config: 200
        self.bodies = defaultdict(list)  # by launch
        self.counts = defaultdict(Counter)
        self.lock = threading.Lock()
        self.now = 0.0
        self._own_clock = threading.local()
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def perf_counter(self):
        """A pass sees the scripted time. To the threads that send them, all requests take equally long."""
        if threading.current_thread() is threading.main_thread():
            return self.now
        self._own_clock.now = getattr(self._own_clock, "now", 0) + 1
        return self._own_clock.now

    def configs(self):
        """The speculative config of each launch."""
        return [speculative_config(launch["arguments"]) for launch in self.stand_in.launches()]

    def complete(self, launch, body):
        config = self.configs()[launch]
        counts = self.counts[launch]
        concurrency = self.concurrencies[counts["readings"] // 2]
        is_warm_up = counts["readings"] % 2 == 0
        rounds = self.rounds(config)
        seconds = len(rounds) * self.step_seconds(config, concurrency) + 1000 * is_warm_up
        self.now += seconds / concurrency
        self.bodies[launch].append(body)
        counts.update(steps=len(rounds), seconds=seconds, verified=1000 * is_warm_up)
        for length in rounds:
            if config and (length > 1 or "model" in config):  # n-gram drafts only where it finds a match
                counts.update(["verified", *range(length - 1)])
        reply = {"choices": [{"token_ids": self.answer, "finish_reason": "stop"}]}
        return self.status(config), json.dumps(reply)

    def metrics(self, launch):
        counts = self.counts[launch]
        counts["readings"] += 1
        labels = 'engine="0",model_name="a b"'
        lines = [
            "# TYPE vllm:inter_token_latency_seconds histogram",
            f"vllm:inter_token_latency_seconds_count{{{labels}}} {counts['steps']:.1f}",
            f"vllm:inter_token_latency_seconds_sum{{{labels}}} {counts['seconds']!r}",
        ]
        if config := self.configs()[launch]:
            lines.append(f"vllm:spec_decode_num_drafts_total{{{labels}}} {counts['verified']:.1f}")
            for position in range(config["num_speculative_tokens"]):
                series = f'vllm:spec_decode_num_accepted_tokens_per_pos_total{{{labels},position="{position}"}}'
                lines.append(f"{series} {counts[position]:.1f}")
        return "\n".join(lines)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path == "/version":
            return self.reply(200, json.dumps({"version": self.server.version}))
        with self.server.lock:
            return self.reply(200, self.server.metrics(int(self.headers["X-Launch"])))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with self.server.lock:
            self.reply(*self.server.complete(int(self.headers["X-Launch"]), body))

    def reply(self, status, text):
        self.send_response(status)
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *arguments):
        pass


def speculative_config(arguments):
    if "--speculative-config" not in arguments:
        return None
    return json.loads(arguments[arguments.index("--speculative-config") + 1])
