"""The frameworks that the agent follows, and the rules that they share for freeing memory safely.

To add one, list it below and write a module or package of its name here, with two functions:

- `on_first_use(module, start)` is called when the job has imported the announcing module. It arranges for `start`
  to be called once the framework uses CUDA.
- `describe()` returns its `base.Framework`.

No module here imports a framework: each uses the one that the job has imported. This file has only the list and
imports nothing, since the hook and `inject.py` run its text before they decide to load the package.
"""

# Each framework's top package, and the module whose import announces it.
FRAMEWORKS = {"torch": "torch.cuda", "cupy": "cupy", "jax": "jax._src.xla_bridge"}
