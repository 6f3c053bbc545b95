"""Every format, by name."""

import numpy as np

from tritwise.formats import ordinary
from tritwise.formats.apart import MLX, HFBitNet, TernaryRows
from tritwise.formats.layouts import I2S, IQ2BN, Blocks
from tritwise.formats.orders import Base3, Planes, ThreeIsZero
from tritwise.formats.ordinary import Ordinary
from tritwise.formats.record import BINARY, TERNARY, TERNARY_AND_TWO, Format

_RECORDS = (
    Blocks("q1_0", 128, BINARY, code_bytes=16),
    Blocks("pq2_0", 128, TERNARY_AND_TWO, code_bytes=32),
    Blocks("q2_0", 64, TERNARY_AND_TWO, code_bytes=16),
    Blocks("tq2_0", 256, TERNARY_AND_TWO, code_bytes=64, scale="last", order=Planes(32)),
    Blocks("tq1_0", 256, TERNARY, code_bytes=52, scale="last", order=Base3(((32, 5), (16, 5), (4, 4)))),
    Blocks("ptq1_0", 128, TERNARY, code_bytes=26, scale="last", order=Base3(((16, 5), (8, 5), (2, 4)))),
    Blocks("tq2_0_g128", 128, TERNARY, code_bytes=32, scale="last", order=ThreeIsZero()),
    Blocks("tq2_0_g128_soa", 128, TERNARY, code_bytes=32, scale="ahead", order=ThreeIsZero()),
    I2S("i2_s", "tensor", TERNARY_AND_TWO, np.float32),
    IQ2BN("iq2_bn", "row", TERNARY_AND_TWO, np.float32),
    TernaryRows("ternary_rows", "row", TERNARY, np.float32),
    HFBitNet("hf_bitnet", "tensor", TERNARY_AND_TWO, np.float32),
    MLX("mlx", 128, TERNARY_AND_TWO, np.float32),
    Ordinary("q8_0", 32, block=32, block_bytes=34, bits=8, zero=128, read=ordinary.read_q8_0),
    Ordinary("q4_0", 32, block=32, block_bytes=18, bits=4, zero=8, read=ordinary.read_q4_0),
    Ordinary("iq4_nl", 32, block=32, block_bytes=18, bits=8, zero=128, read=ordinary.read_iq4_nl),
    Ordinary(
        "q6_k",
        16,
        scale_type=np.float32,
        block=256,
        block_bytes=210,
        bits=8,
        zero=32,
        read=ordinary.read_q6_k,
    ),
    Ordinary(
        "q4_k",
        32,
        scale_type=np.float32,
        block=256,
        block_bytes=144,
        bits=4,
        zero=0,
        read=ordinary.read_q4_k,
        has_minimums=True,
    ),
)

FORMATS: dict[str, Format] = {record.name: record for record in _RECORDS}
