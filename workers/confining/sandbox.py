"""A session's sandbox: which paths it sees and how, and the means that this system has to hold it to that."""

from __future__ import annotations

import contextlib
import errno
import glob
import os
import re
import stat
from collections.abc import Iterable, Iterator, Sequence

from isolate._protocol.addresses import state_home
from isolate._protocol.messages import Confinement, EncodedSpec
from isolate._protocol.supervisor_messages import Guarded, SessionConfig
from isolate._system import errands, landlock, namespaces, seccomp
from isolate._system.namespaces import NO_DEVICES, READ_ONLY
from isolate._system.trees import is_within, remove_tree
from isolate._system.worker_environ import WITHHELD
from isolate.errors import SpecError

from ..interpreter import notices
from ..process import Process, looked_up
from . import abilities
from .views import Views

#: Below the home folder.
_CREDENTIALS = """
    .ssh .gnupg .aws .azure .kube .oci .docker/config.json .netrc .git-credentials .pypirc .npmrc .pgpass .s3cfg .boto
    .vault-token .modal.toml .kaggle .cargo/credentials.toml .huggingface/token .cache/huggingface/token
    .cache/huggingface/stored_tokens .config/gcloud .config/gh .config/git/credentials .config/rclone .config/wandb
    .local/share/keyrings .codex/auth.json .claude/.credentials.json
""".split()  # noqa: SIM905
#: A socket can be reached through a read-only mount, and these give the run of the machine.
_OF_THE_SYSTEM = """
    /run/user /run/dbus /run/secrets /run/docker /run/containerd /run/podman /run/screen /run/systemd/private
    /dev/mem /dev/kmsg /dev/console
""".split()  # noqa: SIM905
_OF_A_RUNTIME = re.compile(r"isolate-(run-|\d+$)")
_TEMPORARY = ("/tmp", "/var/tmp", "/dev/shm")


class Sandbox:
    def __init__(self, spec: EncodedSpec, ours: Sequence[str]) -> None:
        """`ours` are the broker's paths, its run folder first. Raises if the system can't give what is asked."""
        assert spec.sandbox is not None
        self.asked = asked = spec.sandbox
        self.level = abilities.level()
        self._check(asked, spec.target)
        self.shared, private, self._secret = (_existing(asked, field) for field in ("shared", "private", "hidden"))
        home, temporary = os.path.expanduser("~"), {*_TEMPORARY, *(os.path.dirname(each) for each in ours[:1])}
        usual = [*(f"{home}/{name}" for name in _CREDENTIALS), *_OF_THE_SYSTEM, ".env", *ours, *_found(temporary)]
        usual.append(str(state_home()))
        usual = [path for path in _real(usual) if path not in (*self.shared, *private)]
        if os.path.isdir(".env"):  # a virtualenv
            usual = [path for path in usual if path != os.path.realpath(".env")]
        self.hidden = _outermost([*usual, *self._secret])
        self._left_out: list[str] = []  # of the views, in place of being covered
        wanted = [path for path in _real([".", home, *temporary, *private]) if path != "/"]
        for path in (each for each in private if is_within(each, self.shared)):
            raise SpecError(f"The Sandbox's `private` names {path!r}, which is in its `shared`. Share less.")
        for path in (each for each in self.shared if is_within(each, self.hidden)):
            raise SpecError(f"The Sandbox's `shared` names {path!r}, which is hidden or in a hidden folder. Move it.")
        self.viewed = _outermost(path for path in wanted if not is_within(path, [*self.shared, *self.hidden]))
        if is_within(os.getcwd(), self.hidden) and not spec.private_cwd:
            raise SpecError(f"The working folder {os.getcwd()!r} would be hidden. Pass private_cwd, or leave it.")

    @property
    def kinds(self) -> int:
        """Which namespaces it has, besides that of mounts."""
        return namespaces.USERS | namespaces.IPC | namespaces.NETWORK * (self.asked.network != "host")

    def holds(self, path: str) -> bool:
        """Is what is written there the session's own?"""
        return self.level == "namespaces" and is_within(path, self.viewed) and not is_within(path, self.shared)

    def mount(self, views: Views) -> None:
        """In new namespaces. What it may write is left for `seal` to tell."""
        sources = [views.pin(path) for path in self.shared]
        for path in self.viewed:
            views.show_all(path)
        for path, source in zip(self.shared, sources, strict=True):
            views.bind(source, path)
        # git can't work in a repository that has a mount point for a file.
        in_views = (path for path in self.hidden if is_within(path, views.uppers) and self.holds(path))
        files = (path for path in in_views if path.endswith("/.env") and os.path.isfile(path))
        self._left_out, empty = [path for path in files if os.access(os.path.dirname(path), os.W_OK)], None
        for path in (each for each in self.hidden if each not in self._left_out):
            with contextlib.suppress(FileNotFoundError):  # another runtime has just ended
                if not os.path.isdir(path):
                    namespaces.bind(os.devnull, path)  # a library takes an empty file for one with no key in it
                    namespaces.change(path, add=NO_DEVICES if path in self._secret else 0)
                elif empty is None:
                    namespaces.mount_empty(path)
                    empty = views.pin(path)
                else:
                    namespaces.bind(empty, path)
        with contextlib.suppress(OSError):  # the system has no terminals
            namespaces.mount_terminals()

    def arrange(self, source: str | None, cwd: str) -> None:
        """Once, after the first mounts. What is hidden or shared below `source` is so in its `private_cwd` too."""
        for path in self._left_out:
            os.unlink(path)
        for path in (*_outermost(self.shared), *self.hidden):
            if source is not None and path != source and is_within(path, [source]):
                own = os.path.join(cwd, os.path.relpath(path, source))
                if os.path.realpath(parent := os.path.dirname(own)) == parent:  # or else it is in a shared folder
                    remove_tree(own)
                    if os.path.lexists(own):
                        raise SpecError(f"{path!r} can't be kept out of the private_cwd. Move it out of {source!r}.")
                    if path not in self.hidden:
                        os.symlink(path, own)

    def seal(self, views: Views) -> None:
        namespaces.change("/", add=READ_ONLY, recursive=True)
        for path in views.writable:
            try:
                namespaces.change(path, remove=READ_ONLY)
            except OSError as error:  # the path is hidden, or the system itself has mounted it read-only
                if error.errno not in (errno.ENOENT, errno.EINVAL, errno.EPERM):
                    raise

    def lock(self, process: Process, config: SessionConfig) -> None:
        """Do what can't be undone, and what a worker's copies therefore inherit."""
        family, network = os.path.dirname(config.folder), self.asked.network
        if self.level == "landlock":
            devices = [path for path in glob.glob("/dev/*") if path not in self.hidden]
            landlock.restrict([family, *devices, *self.shared, f"{process.folder}.out"], self.hidden)
        if abilities.can_filter():
            has_own = self.level == "namespaces" and network != "host"
            calls = ["connect", *(["sendto"] if has_own else [] if network == "host" else ["bind"])]
            rules = Guarded(network if has_own else "host", self.hidden, [family, *self.shared])
            process.hand_over(rules, seccomp.install([*seccomp.ON_PROCESSES, *calls]))
        errands.deputy = process.run_errand

    def cure_for(self, error: BaseException) -> str:
        """Say which field would have prevented what a constructor or a reset has raised, if the sandbox caused it."""
        cause: BaseException | None = error
        for _ in range(16):
            if cause is None:
                break
            if cure := self._cure_for(f"{cause} {getattr(cause, 'stderr', None)} {getattr(cause, 'output', None)}"):
                return f" {cure}"
            cause = cause.__cause__ or cause.__context__
        return ""

    def _cure_for(self, text: str) -> str | None:
        paths = [os.path.realpath(path) for path in re.findall(r"""['"]([^'"\0\n]+)['"]""", text)]
        if hidden := next((each for each in self.hidden if any(is_within(path, [each]) for path in paths)), None):
            cure = "Take it out of `hidden`" if hidden in self._secret else "Name it in the Sandbox's `shared`"
            return f"Its sandbox hides {hidden!r}. {cure}."
        if re.search("Read-only file system|readonly database|unable to open database", text):
            return "Its sandbox has that path read-only. Name it in the Sandbox's `private` or `shared`."
        if self.level == "landlock" and "Permission denied" in text:
            return "Its sandbox lets it write only in its own folder. Pass private_cwd, or name the path in `shared`."
        if "Invalid cross-device link" in text:
            return "Its sandbox can't rename a folder of the machine's, nor link across views. Name it in `shared`."
        if self.asked.network == "none" and re.search("refused|unreachable|name resolution|not known", text):
            return "Its sandbox has no network. Set the Sandbox's `network` to 'own'."
        if self.asked.network == "own" and "Cannot assign requested address" in text:
            return "Its sandbox has only a loopback of its own. Set the Sandbox's `network` to 'host'."
        return None

    def _check(self, asked: Confinement, target: str) -> None:
        if (lacking := abilities.lacking()) is None:
            return
        is_enough = self.level == "landlock" and abilities.can_filter()
        if not asked.implied and not (is_enough and asked.network == "host" and not asked.private):
            less = " With network='host' and no `private`, you can have the sandbox that Landlock gives." * is_enough
            raise SpecError(f"{target} can't have its sandbox: {lacking}. {abilities.WHAT_IT_TAKES}.{less}")
        notices.pending().advice.append(f"Sessions get only part of a sandbox: {lacking}. {abilities.WHAT_IT_TAKES}.")


#: The sandbox of this worker.
current: Sandbox | None = None


def cure_for(error: BaseException, *, surely: bool = False) -> str:
    """A template has no sandbox yet, but lacks the variables already. A look-up of one isn't `surely` the cause."""
    for name in os.environ.get(WITHHELD, "").split():
        if (name in looked_up and not surely) or name in str(error):
            return f" Its sandbox withholds the variable {name}. Name that in the Sandbox's `keep`."
    return "" if current is None else current.cure_for(error)


def _existing(asked: Confinement, field: str) -> list[str]:
    for path in getattr(asked, field):
        if not (os.path.isdir if field == "private" else os.path.exists)(path):
            raise SpecError(f"The Sandbox's `{field}` names {path!r}, which isn't there. Make it first.")
    return _real(getattr(asked, field))


def _real(paths: Iterable[str]) -> list[str]:
    return [os.path.realpath(path) for path in paths if os.access(path, os.F_OK)]


def _outermost(paths: Iterable[str]) -> list[str]:
    kept: list[str] = []
    for path in sorted(set(paths)):
        if not is_within(path, kept):
            kept.append(path)
    return kept


def _found(temporary: Iterable[str]) -> Iterator[str]:
    """Yield the folders of other runtimes, the system's sockets, and the disks that this user could write to."""
    for folder in temporary:
        with contextlib.suppress(OSError):
            names = os.listdir(folder)
            yield from (f"{folder}/{name}" for name in names if _OF_A_RUNTIME.match(name))
    with contextlib.suppress(OSError):
        yield from (f"/run/{name}" for name in os.listdir("/run") if name.endswith((".sock", ".socket")))
    with contextlib.suppress(OSError):
        for path in (f"/dev/{name}" for name in os.listdir("/sys/class/block")):
            if os.access(path, os.R_OK) and stat.S_ISBLK(os.stat(path).st_mode):
                yield path
