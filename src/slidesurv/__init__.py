"""Cross-validated survival prediction from whole-slide pathology images.

The public names are listed in ``__init__.pyi``. They load on first use, because PyTorch takes
seconds to import and ``slidesurv --help`` does not need it.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
