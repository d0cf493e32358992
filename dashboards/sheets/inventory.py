"""Sheets about the files."""

import os
from pathlib import PurePath

import polars as pl

from calib.dashboards.contents import Contents


def common_folder(contents: Contents) -> str:
    """The folder that holds every file, with its closing separator; empty if that is only the root."""
    folders = {PurePath(path).parent for name in ("sources", "refusals") for path in contents[name]["path"]}
    shared = os.path.commonpath(folders).rstrip(os.sep) if folders else ""
    return shared and shared + os.sep


def file_name(contents: Contents) -> pl.Expr:
    """A row's path without the part that all paths share."""
    return pl.col("path").str.strip_prefix(common_folder(contents)).alias("file")


def listing(name: str, contents: Contents) -> pl.DataFrame:
    """A frame about files, with short paths and dates."""
    return contents[name].with_columns(file_name(contents), pl.col(pl.Datetime).dt.date().cast(pl.String))
