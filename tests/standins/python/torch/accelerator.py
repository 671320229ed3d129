"""As in the real module, a graph here is no `torch.cuda.CUDAGraph`."""

from .cuda import _Graph


class Graph(_Graph):
    def capture_end(self):
        self._end()
