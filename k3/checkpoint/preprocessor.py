"""How `k3.chat.pictures` reads a picture, for vLLM, which refuses a vision model without it."""

import json
from pathlib import Path

from k3.chat.pictures import MAX_FRAMES, MAX_PATCHES, MAX_PATCHES_A_SIDE, MERGE, PATCH

PREPROCESSOR = "preprocessor_config.json"

_SETTINGS = {
    "patch_size": PATCH,
    "merge_kernel_size": MERGE,
    "temporal_merge_kernel_size": MAX_FRAMES,
    "in_patch_limit": MAX_PATCHES,
    "in_patch_limit_each_frame": None,
    "in_patch_limit_video": None,
    "patch_limit_on_one_side": MAX_PATCHES_A_SIDE,
    "fixed_output_tokens": None,
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
    "transparent_bg_fill_stage": "after_resize",
    "transparent_bg_config": {
        "pattern": "chessboard",
        "chessboard_square_size": 8,
        "chessboard_square_on_top_left": True,
        "chessboard_white_value": 255,
        "chessboard_gray_value": 180,
    },
}


def write_preprocessor(folder: Path) -> None:
    (folder / PREPROCESSOR).write_text(json.dumps({"media_proc_cfg": _SETTINGS}, indent=2) + "\n")
