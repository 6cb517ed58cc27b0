"""llama.cpp's converter on many folders in one process: python convert_many.py LLAMA_CPP OUTPUT FOLDER...

It knows tokenizers by their hashes, so that of a tiny model is left out, unless the folder's name begins with "real".
"""

import sys
from importlib import import_module
from pathlib import Path
from unittest.mock import Mock

source, output, *folders = map(Path, sys.argv[1:])
sys.path[:0] = str(source), str(source / "gguf-py")
conversion, gguf = import_module("conversion"), import_module("gguf")

for folder in folders:
    name = conversion.get_model_architecture(
        conversion.ModelBase.load_hparams(folder, False), conversion.ModelType.TEXT
    )
    kind = conversion.get_model_class(name)
    kind.no_mtp = True  # transformers builds no layers for drafting
    model = kind(folder, gguf.LlamaFileType.MOSTLY_F16, output / f"{folder.name}.gguf")
    model = getattr(model, "impl", model)
    model._set_vocab_sentencepiece = Mock(side_effect=FileNotFoundError)  # none has that file, or needs the package
    if not folder.name.startswith("real"):
        model.set_vocab = Mock()
    model.write()
