"""Finds the programs that tests run."""

import shutil

import pytest


def program(name):
    return shutil.which(name) or pytest.fail(f"{name} is not on PATH")
