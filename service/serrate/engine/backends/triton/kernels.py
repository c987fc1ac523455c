# mypy: ignore-errors
# ruff: noqa: ANN001, ANN201, ANN202
"""The Triton kernel for a group of lookups. Triton reads annotations as code, so only constants have them.

A program works out one slot of the result for a tile of neighbouring rows, in float32.
"""

import math

import triton
import triton.language as tl

# Where a batch's tensors start and how many rows it has must not cause a compilation.
_VARYING = ["slots", "sources", "position_weights", "ids", "id_count", "index", "lengths", "ends"]
_SIZES = ["row_count", "row_stride", "slot_count"]


def tiling(width: int, held: str, hashed: bool) -> dict[str, int]:
    """A program's warps and its share: TILE rows, BLOCK numbers of each one's vector, and DEPTH ids at a time.

    Each thread makes one load for an id, of up to 16 bytes. That takes few registers, so many warps fit on the GPU.
    """
    block = min(max(triton.next_power_of_2(width), 2), 128)
    per_load = math.gcd(width, 4 if held == "float32" else 8)
    warps = 4 if block >= 8 * per_load else 2  # a tile of many rows would wait too often for its longest bag
    depth = 2 if hashed or held in ("int8", "int4") else 4  # their arithmetic needs the registers
    registers = 96 if hashed else 64 if held == "float32" else 80  # with fewer, some kernels spill
    tile = max(32 * warps * per_load // block, 2)
    return {"TILE": tile, "BLOCK": block, "DEPTH": depth, "num_warps": warps, "maxnreg": registers}


@triton.jit(do_not_specialize=_VARYING + _SIZES)
def lookup_kernel(
    out,
    matrix,
    slots,
    sources,
    position_weights,
    ids,
    id_count,
    index,
    lengths,
    ends,
    row_count,
    row_stride,
    slot_count,
    WIDTH: tl.constexpr,
    HELD: tl.constexpr,
    DTYPE: tl.constexpr,
    POOLING: tl.constexpr,
    HASHED: tl.constexpr,
    TILE: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPTH: tl.constexpr,
):
    """`lookups.launch` describes the arguments. `row_stride` is that of `index` or, without one, of `ids`."""
    slot = tl.program_id(0) % slot_count
    lanes = tl.arange(0, TILE)
    rows = (tl.program_id(0) // slot_count).to(tl.int64) * TILE + lanes
    in_batch = rows < row_count
    fields = slots + slot * 6  # a `Slot`
    source = sources + tl.load(fields) * 3  # a `SlotSource`

    if index is not None:
        entries = index + rows * row_stride + tl.load(source)
        bags = tl.load(entries, in_batch, other=0)
        sizes = tl.load(lengths + bags, in_batch, other=0).to(tl.int32)
        starts = tl.load(ends + bags, in_batch, other=0) - sizes
        repeated = bags == tl.load(entries - row_stride, in_batch & (lanes > 0), other=-1)
    else:
        sizes = tl.where(in_batch, tl.load(fields + 1), 0).to(tl.int32)
        starts = rows * row_stride
        repeated = lanes < 0

    if POOLING == "none":
        places = tl.zeros([TILE], tl.int64) + tl.load(fields + 2)
        matrix_rows = _matrix_rows(ids, index, source, starts, places, places < sizes, HASHED)
        matrix_rows = tl.where(places < sizes, matrix_rows, tl.load(fields + 3))
        result = _vectors(matrix, matrix_rows, matrix_rows >= 0, WIDTH, HELD, DTYPE, BLOCK)
    else:
        # Each lane can pool its own row's bag, or all can pool one distinct bag after another. The second way takes
        # fewer steps where bags are shared or a few are long.
        steps_apart = (tl.max(sizes) + DEPTH - 1) // DEPTH
        steps_together = tl.sum(tl.where(repeated, 0, (sizes + DEPTH * TILE - 1) // (DEPTH * TILE)))
        reads = (matrix, ids, source, fields)
        if POOLING == "max" or steps_apart < steps_together:  # a maximum depends on which id is first
            result, counts = _pool(
                reads, index, id_count, position_weights, starts, sizes, lanes * 0, 1,
                WIDTH, HELD, DTYPE, POOLING, HASHED, TILE, BLOCK, DEPTH,
            )  # fmt: skip
        else:
            result, counts = tl.zeros([TILE, BLOCK], tl.float32), tl.zeros([TILE], tl.int32)
            waiting = tl.where(sizes > 0, starts, -1)  # no two bags that hold ids start at one place
            start = tl.max(waiting)
            while start >= 0:
                sharers = waiting == start
                size = tl.max(tl.where(sharers, sizes, 0))
                parts, part_counts = _pool(
                    reads, index, id_count, position_weights, start + lanes * 0, size + lanes * 0, lanes, TILE,
                    WIDTH, HELD, DTYPE, POOLING, HASHED, TILE, BLOCK, DEPTH,
                )  # fmt: skip
                result = tl.where(sharers[:, None], tl.sum(parts, 0)[None, :], result)
                counts = tl.where(sharers, tl.sum(part_counts), counts)
                waiting = tl.where(sharers, -1, waiting)
                start = tl.max(waiting)
        if POOLING == "mean":  # torch on a CPU rounds both the sum and the count
            divisors = _rounded(tl.maximum(counts, 1).to(tl.float32), DTYPE)
            result = tl.div_rn(_rounded(result, DTYPE), tl.broadcast_to(divisors[:, None], [TILE, BLOCK]))

    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    targets = ((rows * slot_count + slot) * WIDTH)[:, None] + columns[None, :]
    wanted = in_batch[:, None] & (columns < WIDTH)[None, :]
    if DTYPE == "bfloat16":
        halves = (_rounded(result, DTYPE).to(tl.int32, bitcast=True) >> 16).to(tl.int16)
        tl.store(out.to(tl.pointer_type(tl.int16)) + targets, halves, wanted)
    else:
        tl.store(out + targets, result.to(out.dtype.element_ty), wanted)


@triton.jit
def _pool(
    reads,
    index,
    id_count,
    position_weights,
    starts,
    sizes,
    places,
    STEP: tl.constexpr,
    WIDTH: tl.constexpr,
    HELD: tl.constexpr,
    DTYPE: tl.constexpr,
    POOLING: tl.constexpr,
    HASHED: tl.constexpr,
    TILE: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPTH: tl.constexpr,
):
    """Each lane's sum or maximum over every STEPth id of its bag from `places` on, and how many ids counted."""
    matrix, ids, source, fields = reads
    skipped_row, longest = tl.load(fields + 4), tl.max(sizes)
    pooled = tl.zeros([TILE, BLOCK], tl.float32)
    counts = tl.zeros([TILE], tl.int32)
    done = longest * 0
    while done < longest:
        for turn in tl.static_range(DEPTH):  # so that several reads of the matrix are in flight
            at = places + done + turn * STEP
            matrix_rows = _matrix_rows(ids, index, source, starts, at, at < sizes, HASHED)
            counted = (at < sizes) & (matrix_rows != skipped_row)
            vectors = _vectors(matrix, matrix_rows, counted, WIDTH, HELD, DTYPE, BLOCK)
            if position_weights is not None:
                weights = tl.load(position_weights + tl.load(fields + 5) + at, counted, other=0.0)
                vectors *= _rounded(weights, DTYPE)[:, None]
            elif id_count is not None:
                after_ids = (ids + tl.load(id_count)).to(tl.pointer_type(tl.float32))
                vectors *= _rounded(tl.load(after_ids + starts + at, counted, other=0.0), DTYPE)[:, None]
            if POOLING == "max":  # as in torch, a NaN stays if it is the bag's first, and is passed over if not
                pooled = tl.where(counted[:, None] & ((counts == 0)[:, None] | (vectors > pooled)), vectors, pooled)
            else:
                pooled += vectors
            counts += counted.to(tl.int32)
        done += DEPTH * STEP
    return pooled, counts


@triton.jit
def _matrix_rows(ids, index, source, starts, places, live, HASHED: tl.constexpr):
    """For the ids at `places` in their bags. A bag of dense columns has a source for each place."""
    if index is not None:
        found = tl.load(ids + starts + places, live, other=0)
        shift, modulus = tl.load(source + 1), tl.load(source + 2)
    else:
        own = source + places * 3
        found = tl.load(ids + starts + tl.load(own, live, other=0), live, other=0)
        shift, modulus = tl.load(own + 1, live, other=0), tl.load(own + 2, live, other=0)
    if HASHED:
        remainders = found % tl.maximum(modulus, 1)  # with the id's sign, as in C
        found = tl.where(modulus == 0, found, tl.where(remainders < 0, remainders + modulus, remainders))
    return found + shift


@triton.jit
def _vectors(matrix, rows, live, WIDTH: tl.constexpr, HELD: tl.constexpr, DTYPE: tl.constexpr, BLOCK: tl.constexpr):
    """This program's block of those rows of the matrix, or zeros where they are not `live`."""
    if HELD == "int4":
        starts = matrix + rows * (WIDTH // 2 + 4)
        pairs = _block(starts, live, WIDTH // 2, BLOCK // 2)
        levels = tl.interleave(pairs & 15, pairs >> 4).to(tl.float32)
        tail = _word(starts + WIDTH // 2, live, WIDTH % 8 == 0)
        scales = tail.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
        zeros = (tail >> 16).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
        vectors = _rounded(levels * scales[:, None] + zeros[:, None], DTYPE)
    elif HELD == "int8":
        starts = matrix + rows * (WIDTH + 8)
        levels = _block(starts, live, WIDTH, BLOCK).to(tl.float32)
        scales = _word(starts + WIDTH, live, WIDTH % 4 == 0).to(tl.float32, bitcast=True)
        zeros = _word(starts + WIDTH + 4, live, WIDTH % 4 == 0).to(tl.float32, bitcast=True)
        vectors = _rounded(levels * scales[:, None] + zeros[:, None], DTYPE)
    elif HELD == "bfloat16":
        halves = _block(matrix.to(tl.pointer_type(tl.int16)) + rows * WIDTH, live, WIDTH, BLOCK)
        vectors = (halves.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    else:
        vectors = _block(matrix + rows * WIDTH, live, WIDTH, BLOCK).to(tl.float32)
        if HELD != DTYPE:
            vectors = _rounded(vectors, DTYPE)
    return vectors


@triton.jit
def _block(starts, live, COLUMNS: tl.constexpr, BLOCK: tl.constexpr):
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    return tl.load(starts[:, None] + columns[None, :], live[:, None] & (columns < COLUMNS)[None, :], other=0)


@triton.jit
def _word(starts, live, ALIGNED: tl.constexpr):
    """Four bytes as an int32. A GPU faults on a load that is not aligned."""
    if ALIGNED:
        word = tl.load(starts.to(tl.pointer_type(tl.int32)), live, other=0)
    else:
        word = tl.load(starts, live, other=0).to(tl.int32)
        for at in tl.static_range(1, 4):
            word |= tl.load(starts + at, live, other=0).to(tl.int32) << 8 * at
    return word


@triton.jit
def _rounded(numbers, DTYPE: tl.constexpr):
    """The nearest numbers that DTYPE has, as float32. GPUs before sm_80 have no instruction for bfloat16."""
    if DTYPE == "bfloat16":
        bits = numbers.to(tl.int32, bitcast=True)
        nearest = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16 << 16
        numbers = tl.where(numbers == numbers, nearest, 0x7FC00000).to(tl.float32, bitcast=True)
    elif DTYPE == "float16":
        numbers = numbers.to(tl.float16).to(tl.float32)
    return numbers
