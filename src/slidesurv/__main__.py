"""``python -m slidesurv``, for where the ``slidesurv`` command is not on the path."""

from slidesurv.cli.main import main

main()
