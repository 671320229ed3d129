"""An import system of the agent's own, for a job that is already running. `inject.py` calls `install`.

The job may be iterating over `sys.modules`, so nothing is ever put there, and none of its import hooks is called.
The agent's modules have their own `__import__`. It uses a module of the standard library that the job has imported
already, and loads any other into a private table. If the job later imports `vramscope` itself, it is given the
same modules, so there is still one agent.

C code that imports a module looks for it in `sys.modules` afterwards, and fails if it is private. So the agent
cannot use `ctypes.Structure`, nor `dataclasses`, which looks there for the module of its class.
"""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Sequence

    MODULES: "dict[str, Any]" = {}

sys, posix = MODULES["sys"], MODULES["posix"]
_bootstrap, _external = MODULES["_frozen_importlib"], MODULES["_frozen_importlib_external"]
_Module: "Any" = type(sys)

# How long an exit or a fork waits for a load.
_WAIT_SECONDS = 10
# A second copy of one of these would undo what the agent did to the first, so the job is given ours.
_ONE_PER_PROCESS = ("gc", "atexit")
# These import others when they are first used, so the job's copy will do only if it has those too.
_LAZY_IMPORTS = {"collections": ("heapq",), "inspect": ("re", "tokenize")}
if sys.version_info >= (3, 15):
    _LAZY_IMPORTS["contextlib"] = ("inspect",)
_IMPORTS_FROM_C = {"array": ("collections.abc",) if sys.version_info >= (3, 10) else ()}


class _Table(dict):  # type: ignore[type-arg]
    """The private modules. Those of the standard library see this as `sys.modules`."""

    def __missing__(self, name: str) -> "Any":
        return MODULES[name]


class _ReadOnlySource(_external.SourceFileLoader):  # type: ignore[misc, name-defined]
    def get_data(self, path: str) -> "Any":
        """The usual way calls the job's `__import__`."""
        with MODULES["_io"].FileIO(path) as file:
            return file.read()

    def set_data(self, *arguments: object, **keywords: object) -> None:
        """Writes no bytecode file."""


class Importer:
    """It is on `sys.meta_path` for the job's own `import vramscope`, and for the next monitor to find."""

    is_vramscopes = True

    def __init__(self, files: "dict[str, str]") -> None:
        self._files = files
        self._get_pid = posix.getpid
        self._pid = self._get_pid()
        # Held by whichever thread is loading: a monitor's, the agent's or the job's.
        self.lock = MODULES["_thread"].RLock()
        self._table = _Table()
        # Copies of the job's packages, on which private submodules can be set.
        self._packages: dict[str, Any] = {}
        self._finders: dict[str, Any] = {}
        self._is_holding_exit = False
        # A copy that the job has imported may be another version, so the rest must come from its files too.
        self._has_own_copy = "vramscope" in MODULES
        self._agent_builtins = _builtins_with(self._import)
        self._library_builtins = _builtins_with(self._import_for_library)
        self._sys = _Module("sys")
        vars(self._sys).update(modules=self._table, __getattr__=lambda name: getattr(sys, name))

    def load(self, name: str) -> "Any":
        """As `importlib.import_module`."""
        with self.lock:
            parent, _, child = name.rpartition(".")
            package = self.load(parent) if parent else None
            module = self.loaded(name) or self._load_new(name, package)
            if package is not None and child not in vars(package):
                setattr(package, child, module)
            return module

    def loaded(self, name: str) -> "Any":
        # The job's `watch` would import the rest of the agent in the usual way.
        if name == "vramscope.agent.watch" or (_is_ours(name) and name in self._table):
            return self._table.get(name)
        module = MODULES.get(name)
        if module is None and name in MODULES:
            raise ImportError(f"the job forbids importing {name}")
        if not (_is_complete(module) and all(each in MODULES for each in _LAZY_IMPORTS.get(name, ()))):
            if module is not None and _is_ours(name):
                raise ImportError(f"the job is in the middle of importing {name}; try again")
            return self._table.get(name)
        if "__path__" in vars(module) and name not in self._packages:
            self._packages[name] = _Module(name)
            vars(self._packages[name]).update(vars(module))
        return self._packages.get(name, module)

    def _import_for_library(self, name: str, *arguments: "Any", **keywords: "Any") -> "Any":
        if name == "enum":
            # The job's copy would look for `re` or `signal` in the real `sys.modules`.
            with self.lock:
                return self._table.get(name) or self._load_new(name, None)
        return self._sys if name == "sys" else self._import(name, *arguments, **keywords)

    def _import(
        self,
        name: str,
        globals: "Any" = None,
        locals: object = None,
        fromlist: "Sequence[str] | None" = (),
        level: int = 0,
    ) -> "Any":
        if level:
            name = _bootstrap._resolve_name(name, globals["__package__"], level)
        if name == "typing":
            with self.lock:
                return self._table.get("light_typing") or self._load_light_typing()
        module = self.load(name)
        if not fromlist:
            return self.load(name.partition(".")[0])
        if "__path__" in vars(module):
            for child in fromlist:
                if child != "*" and not hasattr(module, child):
                    self.load(f"{name}.{child}")
        return module

    def _load_light_typing(self) -> "Any":
        module = _Module("typing")
        module.__builtins__ = self._agent_builtins
        self._execute("light_typing.py", module)
        return self._table.setdefault("light_typing", module)

    def _load_new(self, name: str, package: "Any") -> "Any":
        spec = self._find(name, package)
        if spec is None:
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)
        if spec.loader is _bootstrap.BuiltinImporter or type(spec.loader) is _external.ExtensionFileLoader:
            return self._table.setdefault(name, self._load_compiled(spec))
        module = self._table[name] = _bootstrap.module_from_spec(spec)
        module.__builtins__ = self._agent_builtins if _is_ours(name) else self._library_builtins
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del self._table[name]
            raise
        return self._table[name]

    def _find(self, name: str, package: "Any") -> "Any":
        if _is_ours(name) and not self._has_own_copy:
            path = self._embedded(name)
            return path and _bootstrap.ModuleSpec(name, self, is_package=path.endswith("/__init__.py"))
        if name in sys.builtin_module_names:
            return _bootstrap.BuiltinImporter.find_spec(name)
        for directory in _library_directories() if package is None else package.__path__:
            if directory not in self._finders:
                compiled = (_external.ExtensionFileLoader, _external.EXTENSION_SUFFIXES)
                bytecode = (_external.SourcelessFileLoader, [".pyc"])
                self._finders[directory] = _external.FileFinder(
                    directory, compiled, (_ReadOnlySource, [".py"]), bytecode
                )
            spec = self._finders[directory].find_spec(name)
            if spec is not None and spec.loader is not None:
                return spec
        return None

    def _load_compiled(self, spec: "Any") -> "Any":
        """Python itself would put a module with single-phase initialisation into `sys.modules`."""
        for needed in ("ctypes", *_IMPORTS_FROM_C.get(spec.name, ())):
            if needed not in MODULES:
                raise ImportError(f"the job has not imported {needed}, which every supported framework does")
        ctypes = MODULES["ctypes"]
        pointer, function = ctypes.c_void_p, ctypes.PYFUNCTYPE
        if spec.loader is _bootstrap.BuiltinImporter:
            # Pairs of a name and a function.
            pairs, place = ctypes.POINTER(pointer).in_dll(ctypes.pythonapi, "PyImport_Inittab"), 0
            while ctypes.string_at(pairs[place]) != spec.name.encode():
                place += 2
            initialise = function(pointer)(pairs[place + 1])
        else:
            initialise = function(pointer)((f"PyInit_{spec.name}", ctypes.PyDLL(spec.origin)))
        made = ctypes.cast(self._call(initialise), ctypes.py_object).value
        if type(made) is not _Module:
            # It is only a definition, and Python can safely do the rest.
            made = _bootstrap.module_from_spec(spec)
            self._call(MODULES["_imp"].exec_dynamic, made)
            return made
        definition = function(pointer, ctypes.py_object)(("PyModule_GetDef", ctypes.pythonapi))(made)
        # Such a module may look itself up by its definition.
        if not function(pointer, pointer)(("PyState_FindModule", ctypes.pythonapi))(definition):
            add = function(ctypes.c_int, ctypes.py_object, pointer)(("PyState_AddModule", ctypes.pythonapi))
            add(made, definition)
        return _bootstrap._init_module_attrs(spec, made)

    def _call(self, function: "Any", *arguments: object) -> "Any":
        """C code imports through the `__import__` of the frame that called it."""
        return eval("function(*arguments)", {"__builtins__": self._library_builtins}, locals())

    def _embedded(self, name: str) -> "str | None":
        stem = name.replace(".", "/")
        return next((path for path in (f"{stem}/__init__.py", f"{stem}.py") if path in self._files), None)

    def _execute(self, path: str, module: "Any") -> None:
        module.__file__ = f"<vramscope>/{path}"
        exec(compile(self._files[path], module.__file__, "exec", dont_inherit=True), vars(module))

    def create_module(self, spec: object) -> None:
        return None

    def exec_module(self, module: "Any") -> None:
        self._execute(str(self._embedded(module.__name__)), module)

    def find_spec(self, name: str, path: object = None, target: object = None) -> "Any":
        """Serves the job's own imports. It gets packages of its own, and the agent's modules in them."""
        if name in _ONE_PER_PROCESS:
            return _bootstrap.ModuleSpec(name, _Sharer(self), origin="built-in")
        if not _is_ours(name):
            return None
        parent = MODULES.get(name.rpartition(".")[0])
        if name == "vramscope":
            found = _external.PathFinder.find_spec(name)
            if self._has_own_copy or (found is not None and found.submodule_search_locations is None):
                return None  # A script of the job's happens to have this name.
        spec = self._find(name, parent)
        is_module = spec is not None and spec.submodule_search_locations is None
        # The others at the top of the package serve the job's own calls, and import as the job does.
        if is_module and (name in self._table or name.count(".") > 1):
            return _bootstrap.ModuleSpec(name, _Sharer(self))
        return spec

    def hold_exit_and_forks(self) -> None:
        """Makes them wait for a load that is under way."""
        if not self._is_holding_exit:
            self.load("atexit").register(self._at_exit)
            posix.register_at_fork(before=self._wait, after_in_child=self._renew_lock)
            self._is_holding_exit = True

    def _wait(self) -> None:
        """A child that was forked during a load would inherit half of a module."""
        if self._pid == self._get_pid() and self.lock.acquire(timeout=_WAIT_SECONDS):
            self.lock.release()

    def _renew_lock(self) -> None:
        """The thread that held it is not in the child."""
        self.lock = type(self.lock)()

    def _at_exit(self) -> None:
        """A job that began to exit during the load would not run the agent's own exit handler."""
        self._wait()
        getattr(self._table.get("vramscope.agent.service"), "stop", int)()


class _Sharer:
    """A loader that gives the job one of the private modules."""

    def __init__(self, importer: Importer) -> None:
        self._importer = importer

    def create_module(self, spec: "Any") -> "Any":
        module = self._importer.load(spec.name)
        self._own_spec = module.__spec__
        return module

    def exec_module(self, module: "Any") -> None:
        module.__spec__ = getattr(self, "_own_spec", module.__spec__)


def _is_ours(name: str) -> bool:
    return name.partition(".")[0] == "vramscope"


def _is_complete(module: "Any") -> bool:
    """It is not a mock or a lazy proxy, and no thread is still running its body."""
    return type(module) is _Module and not getattr(vars(module).get("__spec__"), "_initializing", False)


def _library_directories() -> "list[str]":
    """Not all of `sys.path`, where a file of the job's could have a standard module's name."""
    library = MODULES["os"].__file__.rpartition("/")[0]
    compiled = [entry for entry in list(sys.path) if type(entry) is str and entry.endswith("/lib-dynload")]
    return [library, *compiled, f"{library}/lib-dynload"]


def _builtins_with(import_function: "Any") -> "dict[str, Any]":
    """It leaves out data, such as a prompt's `_`, which a copy would keep alive."""
    kept = (type(len), type(_is_ours), bool, type(None), type(...), type(NotImplemented))
    everything = vars(MODULES["builtins"]).copy()
    builtins = {
        name: value
        for name, value in everything.items()
        if name != "_" and (issubclass(type(value), type) or issubclass(type(value), kept))
    }
    return {**builtins, "__import__": import_function}


def _installed() -> "Any":
    importers = (each for each in list(sys.meta_path) if "is_vramscopes" in vars(type(each)))
    return next(importers, None)


def install(files: "dict[str, str]") -> "Any":
    """Returns the job's one importer. Of two that are installed at once, the second is never used."""
    if _installed() is None:
        # Behind the job's own hooks, which it may take off again by their place. It is one C call, so the list
        # cannot change half-way. A thread that is going through the list asks one finder twice, and skips none.
        place = map(sys.meta_path.index, [_bootstrap.BuiltinImporter])
        next(map(sys.meta_path.insert, place, [Importer(files)]))
    return _installed()
