"""A model on loopback that speaks OpenAI's chat completions, keeps connections alive and never repeats itself."""

import contextlib
import json
import secrets
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def never_the_same(request):
    return {"content": secrets.token_hex(8)}


@contextlib.contextmanager
def mock_model(answer=never_the_same):
    """Yield its address, and the list of the requests that it gets."""

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_POST(self):
            requests.append(request := json.loads(self.rfile.read(int(self.headers["content-length"]))))
            message = {"role": "assistant", "content": None, **answer(request)}
            choice = {
                "index": 0,
                "message": message,
                "finish_reason": "tool_calls" if "tool_calls" in message else "stop",
            }
            usage = {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2}
            reply = {"id": secrets.token_hex(4), "object": "chat.completion", "created": 1, "model": "mock"}
            body = json.dumps({**reply, "choices": [choice], "usage": usage}).encode()
            if request.get("stream"):  # all in one chunk
                calls = [{"index": 0, **call} for call in choice.pop("message").get("tool_calls", ())]
                choice["delta"] = {**message, "tool_calls": calls or None}
                chunk = {**reply, "object": "chat.completion.chunk", "choices": [choice], "usage": usage}
                body = f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n".encode()
            self.send_response(400 if "refuse" in str(request["messages"][-1]) else 200)
            self.send_header("content-type", "text/event-stream" if request.get("stream") else "application/json")
            self.send_header("content-length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *arguments):
            pass

    requests = []
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1", requests
        finally:
            server.shutdown()
