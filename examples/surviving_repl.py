"""A Python tool that comes back from a crash or a hang with its variables as they were before that call."""

import isolate


class Repl:
    def __init__(self) -> None:
        self.names: dict[str, object] = {}

    def run(self, code: str) -> str:
        exec(code, self.names)
        return f"x = {self.names['x']}"


repl = isolate.isolated(Repl, checkpoint=1, step_timeout=3)()
print(repl.run("import ctypes, time; x = time.time_ns() % 1000"))  # no replay could repeat this
for code in ("x = 0; ctypes.string_at(0)", "x = 0; time.sleep(60)", "x += 1"):
    try:
        print(repl.run(code))
    except isolate.IsolateError as error:
        print(f"{type(error).__name__}, and still", repl.run("pass"))
