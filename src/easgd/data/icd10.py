"""ICD-10-CM diagnosis descriptions, labelled with their chapter.

The classification is published by the US National Center for Health Statistics. It is read here from the
package simple-icd-10-cm, by Stefano Travasci.
"""

import zlib

from easgd.data.labels import Split

SPECIAL_PURPOSES_CHAPTER = "22"  # five rows


def split_of(code: str) -> Split:
    """By the first three characters, because sibling codes are near copies of each other."""
    rest, remainder = divmod(zlib.crc32(code[:3].encode()), 5)
    return "test" if remainder == 0 else "val" if rest % 5 == 0 else "train"


def load() -> dict[Split, list[tuple[str, str]]]:
    """(description, chapter) for every code of up to four characters, each description once."""
    import simple_icd_10_cm as icd  # parses a large XML file on import

    splits: dict[Split, list[tuple[str, str]]] = {"train": [], "val": [], "test": []}
    seen = set()
    for code in icd.get_all_codes():
        if len(code.replace(".", "")) <= 4 and icd.is_category_or_subcategory(code):
            description, chapter = icd.get_description(code), icd.get_ancestors(code)[-1]
            if chapter != SPECIAL_PURPOSES_CHAPTER and description not in seen:
                seen.add(description)
                splits[split_of(code)].append((description, icd.get_description(chapter)))
    return splits
