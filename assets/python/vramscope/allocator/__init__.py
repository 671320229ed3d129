"""Puts vramscope's allocator in place of PyTorch's, for `vramscope run --allocator`.

The allocator itself is the Rust library. `swap` is the way in.
"""
