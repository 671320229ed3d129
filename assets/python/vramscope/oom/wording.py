"""The sentences of a report that the executable also prints, for jobs with no Python in them.

`src/monitor/model/oom/wording.rs` reads the table from this file. A line is a key, spaces and a sentence,
with plain `{names}` for its figures; a line that begins with a space continues the one before.
"""

from __future__ import annotations

_TABLE = """
headline            {pid} ran out of memory on cuda:{ordinal}: {because}.
because.request     one request is larger than the whole GPU
because.limit       it reached its own memory limit
because.neighbours  other processes hold much of the GPU
because.fragmented  its cache is too fragmented to use
because.live        its own live memory left no room
asked               Asked for: {requested}{place}
place               at {file}:{line}
held                It held: {live} live, {cached} cached and {other} other
gpu                 The GPU: {free} free of {total}; {others}
others.none         no other process
others.unlisted     {elsewhere} is held outside its allocator, by processes that cannot be told apart here
others.hidden       {elsewhere} is held by processes that cannot be seen from here
others.one          {who} holds {used}
others.more         others hold {used}
trend.rising        Trend: live memory rose by {rise} in the last {span}
trend.level         Trend: live memory was not rising in the last {span}
advice              Advice: {advice}
advice.request      One request for {requested} cannot fit in {total}, whatever else is freed. Check its
                    shape, or do that work in at least {pieces} pieces.
advice.neighbours   {holder}, and this job was {short} short. Wait for that memory, or let `vramscope pick`
                    choose another GPU.
advice.fragmented   {cached} is stuck between live blocks, in pieces too small for {requested}. Allocate what
                    lives long first, and use fewer distinct sizes.
advice.other        {other} is outside the allocator, in CUDA's context and other libraries' memory. Free or
                    limit that.
advice.rising       Live memory has grown by {rise} in {span}, to {live}. Something keeps what it allocates.
advice.live         With {live} live, out of the {room} that it could have, there was no room for more. Keep
                    less at once, or use a larger GPU.
"""
_SENTENCES = dict(line.split(None, 1) for line in _TABLE.strip().replace("\n" + " " * 20, " ").splitlines())


def say(key: str, **figures: object) -> str:
    return _SENTENCES[key].format(**figures)


def size(count: int) -> str:
    """`518 MiB`, `46.2 GiB`, as the executable writes them."""
    # Each limit is where the smaller unit would round up to 1024.
    for limit, shift, unit in ((1024, 0, "B"), (1_048_064, 10, "KiB"), (1_073_217_536, 20, "MiB")):
        if count < limit:
            return f"{count / (1 << shift):.0f} {unit}"
    gib = count / (1 << 30)
    return f"{gib:.1f} GiB" if gib < 1023.95 else f"{gib / 1024:.1f} TiB"


def span(ms: int) -> str:
    seconds = ms // 1000
    if seconds < 120:
        return f"{seconds} s"
    return f"{seconds // 60} min" if seconds < 7_200 else f"{seconds // 3_600} h"
