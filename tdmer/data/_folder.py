"""The user's own images, with their classes from folders or from a table."""

from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path

from tdmer.data._cells import classes_in_names, refuse_alike
from tdmer.data._dataset import DataError, DataOptions, Dataset, some
from tdmer.data._files import (
    Notes,
    describe_entry,
    entries,
    find_images,
    plain_name,
    refuse_broken_links,
)
from tdmer.data._labelled import open_labelled, open_with_evident_table
from tdmer.data._layout import Layout, NoClassFolders, find_layout, is_generic, unrecorded_layout
from tdmer.data._listings import (
    ByClass,
    ClassFolders,
    assemble_files,
    open_splits,
    refuse_archives,
    required_folder,
)


def open_folder(options: DataOptions) -> Dataset:
    """A table is used unasked only where the folders give no classes to tell apart."""
    root = required_folder(options, "a folder per class, or train/ and val/")
    if options.labels is not None or options.label_from_name or "tables" in (options.layout or ()):
        return open_labelled(root, options)
    notes = Notes(root)
    if options.class_names is not None:
        layout = Layout(**options.layout) if options.layout else unrecorded_layout(root)
        return _open_classes(root, layout, options, notes)
    try:
        dataset = _open_classes(root, find_layout(root, options, notes), options, notes)
    except NoClassFolders:
        if labelled := open_with_evident_table(root, options):
            return labelled
        _refuse_labels_in_names(root)
        refuse_archives(root)
        raise
    name, *others = dataset.class_names
    if others or options.class_depth or (name in options.learnt and not is_generic(name)):
        return dataset
    if labelled := open_with_evident_table(root, options):
        return labelled
    if not (options.may_have_one_class or (options.learnt and not is_generic(name))):
        _refuse_labels_in_names(root)
    return dataset


def _refuse_labels_in_names(root: Path) -> None:
    if names := classes_in_names(list(find_images(root))):
        raise DataError(
            f"{root} has no folder for each class; give --label-from-name to take the classes "
            f"{some(names)} from the files' names"
        )


def _open_classes(root: Path, layout: Layout, options: DataOptions, notes: Notes) -> Dataset:
    roots = [root / path for path in (layout.train, layout.test) if path is not None]
    _pass_over_surroundings(root, roots, notes)
    splits = open_splits(roots, options, notes)
    insides = (layout.train_inside, layout.test_inside)
    train, *tests = _name_classes(
        [_group(x, inside, options, notes) for x, inside in zip(splits, insides, strict=False)],
        known={*(options.class_names or ()), *options.learnt},
    )
    names = options.class_names or _class_names(train, tests, roots, options.learnt)
    for name in sorted({*train} - {*names}):
        notes.pass_over("classes that came after the run began", name)
    if layout.train_inside:
        for name in splits[0].names:
            _pass_over_surroundings(roots[0] / name, [roots[0] / name / x for x in insides], notes)
    else:
        _offer_deeper_classes(train, notes)

    def place(folder: str, inside: str) -> str:
        return plain_name(Path(folder, *["*"] * (options.class_depth or 1), inside).as_posix())

    words = f"training classes in {place(layout.train, layout.train_inside)}"
    if layout.test is not None:
        words += f", test classes in {place(layout.test, layout.test_inside)}"
    used = ["class_depth", "test_split" if tests else "holdout"]
    found = notes.found(words, used, layout._asdict())
    test = (roots[1], tests[0]) if tests else None
    return assemble_files(names, (roots[0], train), test, options, found)


def _group(split: ClassFolders, inside: str, options: DataOptions, notes: Notes) -> ByClass:
    """The images by the path of their class's folder."""
    depth = 1 if inside else options.class_depth or 1
    groups: dict[str, list[str]] = {}
    for name in split.names:
        paths = list(split.images(name, inside))
        if not paths:
            notes.pass_over("folders without images", split.root / name)
        for path in paths:
            folder = name if depth == 1 else plain_name("/".join(path.split("/")[:-1][:depth]))
            groups.setdefault(folder, []).append(path)
    if options.class_names is None:
        above = {parent for paths in groups.values() for parent in Path(paths[0]).parents}
        for folder_above in sorted(x for x in above if len(x.parts) < depth):
            refuse_broken_links(split.root / folder_above)
    return groups


def _name_classes(splits: Sequence[ByClass], known: Collection[str]) -> list[ByClass]:
    """By their folders' names, but by path where a split has both Apple/Red and Pepper/Red."""
    last = {folder: folder.rpartition("/")[2] for split in splits for folder in split}
    counts = (Counter(last[folder] for folder in split) for split in splits)
    shared = {name for own in counts for name, count in own.items() if count > 1}
    names = {x: x if name in shared or x in known else name for x, name in last.items()}
    return [{names[folder]: paths for folder, paths in split.items()} for split in splits]


def _class_names(
    train: ByClass, tests: Sequence[ByClass], roots: Sequence[Path], learnt: Sequence[str]
) -> list[str]:
    if not train:
        raise NoClassFolders(f"{roots[0]} has no folder with images; it needs one for each class")
    refuse_alike(train, learnt, f"merge their folders in {roots[0]}")
    only_tested = {name for test in tests for name in test} - {*train}
    if unknown := sorted(only_tested - {*learnt}):
        raise DataError(
            f"{roots[1]} has classes with no images in {roots[0]}: {some(unknown)}; "
            "a class's folders must have the same name"
        )
    return [*sorted(train), *sorted(only_tested)]


def _pass_over_surroundings(root: Path, used: Sequence[Path], notes: Notes) -> None:
    """All that lies beside the way from `root` to the folders in the `used` ones."""
    way = {x for path in used for x in (path, *path.parents) if x.is_relative_to(root)}
    for folder in sorted(x for x in way if x.is_dir()):
        for entry in entries(folder):
            kind = describe_entry(entry)
            if Path(entry) not in way and not (kind == "folders" and folder in used):
                notes.pass_over(kind, Path(entry))


def _offer_deeper_classes(train: ByClass, notes: Notes) -> None:
    folders = {path.rpartition("/")[0] for paths in train.values() for path in paths}
    if len(folders) > len(train):
        depth = 1 + max(folder.count("/") for folder in folders)
        notes.hints.append(
            f"The training images lie in {len(folders):,} folders; "
            f"--class-depth {depth} makes each of them a class."
        )
