"""One child process serves all of a worker's checks: starting it takes longer than most do."""

import contextlib
import os

import pytest

from opcheck.core.run.child import Child


@pytest.fixture(autouse=True, scope="session")
def _shared_child():
    with Child() as child, pytest.MonkeyPatch.context() as patching:

        def in_this_folder(ahead, python=None):
            if python:
                return Child(ahead=ahead, python=python)
            child.call(os.chdir, os.getcwd())
            return contextlib.nullcontext(child)

        patching.setattr("opcheck.core.run.runner.Child", in_this_folder)
        yield
