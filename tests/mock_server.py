"""An OpenAI-compatible server on the loopback interface, which misbehaves on request."""

import json
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def completion(content, finish_reason="stop", **more):
    message = content if isinstance(content, dict) else {"content": content}
    return {"choices": [{"message": {"role": "assistant", **message}, "finish_reason": finish_reason, **more}]}


def token_completion(tokens, finish_reason="stop"):
    return {"choices": [{"text": "", "token_ids": tokens, "finish_reason": finish_reason}]}


class Mock(ThreadingHTTPServer):
    """It answers "re: PROMPT", unless `behave(handler, prompt, attempt)` replies itself and returns True.

    A prompt of token ids comes to `behave` as a tuple, and only `behave` answers it.
    """

    request_queue_size = 1024

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.behave = lambda handler, prompt, attempt: False
        self.models = [{"id": "served"}]
        self.bodies, self.attempts = [], Counter()
        self.lock, self.released = threading.Lock(), threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self.released.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, address):
        pass  # a client that has given up


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.reply(200 if self.path == "/v1/models" else 404, {"data": self.server.models})

    def do_POST(self):
        self.body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        prompt = tuple(self.body.get("prompt", ())) or self.body["messages"][-1]["content"]
        with self.server.lock:
            self.server.bodies.append(self.body)
            self.server.attempts[prompt] += 1
            attempt = self.server.attempts[prompt]
        if self.path not in ("/v1/chat/completions", "/v1/completions"):
            self.reply(404, {})
        elif not self.server.behave(self, prompt, attempt):
            self.reply(200, completion(f"re: {prompt}"))

    def reply(self, status, content, headers=None):
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(content)
        return True

    def stall(self):
        return self.server.released.wait()

    def trickle(self):
        self.reply(200, b"", {"Content-Length": 1 << 20})
        while not self.server.released.wait(0.02):
            self.wfile.write(b" ")
        return True

    def log_message(self, *arguments):
        pass
