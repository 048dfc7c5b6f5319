"""Write a checkpoint with all of the released model's tensors, in sparse files that hold zeros.

It takes some 100 MB of disk, and tests scale, not output. SOURCE is a folder with the released
config.json and model.safetensors.index.json.

    python -m benchmarks.make_full_size SOURCE FOLDER
"""

import argparse
import shutil
from collections import defaultdict
from pathlib import Path

from benchmarks.make_slice import Tensors, encode_header, stored_dtype
from k3_plugin.checkpoint.folder import INDEX, read_json
from k3_plugin.checkpoint.index import read_index
from k3_plugin.checkpoint.layout import stored_tensors, tensor_slices
from k3_plugin.checkpoint.naming import match_names
from k3_plugin.model.config import K3Config
from k3_plugin.model.vision_config import VisionConfig

PADDED_A_LOG = (128,)


def released_tensors(source: Path) -> Tensors:
    raw = read_json(source / "config.json")
    config = K3Config.from_dict(raw)
    parts = stored_tensors(tensor_slices(config))
    tower = VisionConfig.from_dict(raw).tensor_shapes()
    tensors: Tensors = {name: ("BF16", shape) for name, shape in tower.items()}
    for name, stored_name in match_names(config, parts, read_index(source)).items():
        shape = PADDED_A_LOG if name.endswith("A_log") else parts[name].shape
        tensors[stored_name] = (stored_dtype(name, parts[name]), shape)
    return tensors


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("source", type=Path)
    parser.add_argument("folder", type=Path)
    args = parser.parse_args()

    tensors, total = released_tensors(args.source), 0
    shards: dict[str, Tensors] = defaultdict(dict)
    for name, file_name in read_index(args.source).items():
        shards[file_name][name] = tensors[name]
    args.folder.mkdir(parents=True)
    for file_name, held in shards.items():
        header, _, size = encode_header(held)
        with (args.folder / file_name).open("wb") as file:
            file.write(header)
            file.truncate(len(header) + size)
        total += size
    for name in ("config.json", INDEX):
        shutil.copyfile(args.source / name, args.folder / name)
    print(f"{len(tensors):,} tensors of {total:,} bytes, in {len(shards)} files")


if __name__ == "__main__":
    main()
