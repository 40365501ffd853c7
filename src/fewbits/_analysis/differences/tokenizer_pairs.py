"""Comparing how two models turn text and chats into ids, for each pairing of folders and GGUFs."""

from collections.abc import Iterator
from pathlib import Path

from fewbits._analysis.differences.chat_templates import CHAT_TEMPLATE, template_differences, variable_differences
from fewbits._analysis.differences.difference import Difference, contrast
from fewbits._analysis.differences.end_tokens import Ends, end_difference, ends_of_folder, id_differences, stated_ids
from fewbits._analysis.differences.folder_tokenizers import behaviour_differences, read_tokenizer, tokenizer_files
from fewbits._analysis.differences.gguf_tokenizer import (
    GgufTokenizer,
    has_vocabulary,
    read_gguf_tokenizer,
    templates_in,
)
from fewbits._analysis.differences.tokenization import (
    TOKENIZER,
    Tokenization,
    differs,
    framing_differences,
    splitting_difference,
    vocabulary_as_texts,
    vocabulary_difference,
)
from fewbits._checkpoints import Checkpoint
from fewbits._checkpoints.model_files import has_tokenizer
from fewbits._report.gaps import EXCLUDED, HARMLESS, NOT_COMPARED
from fewbits._targets.gguf import tokenizer_check
from fewbits._targets.gguf.pre_tokenizers import PROBE, PreTokenizer, known_like
from fewbits._targets.gguf.tokenizer_chats import chat_templates, sample_chats
from fewbits._targets.gguf.tokenizer_files import ModelTokenizer, load_tokenizer
from fewbits._targets.gguf.tokenizer_vocabulary import prefixes_space
from fewbits._words import cause_of


def tokenizer_differences(reference: Checkpoint, actual: Checkpoint, exclude: list[str]) -> list[Difference]:
    sides = reference, actual
    if any(side.gguf is None and side.folder is None for side in sides):
        return [Difference(TOKENIZER, HARMLESS, "a lone file of tensors has none")]
    has_own = [_has_tokenizer(side) for side in sides]
    differences = [Difference(name, EXCLUDED, "not compared") for name in (TOKENIZER, CHAT_TEMPLATE) if name in exclude]
    templates = _templates(reference)
    if all(has_own) and CHAT_TEMPLATE not in exclude:
        differences += template_differences(templates, _templates(actual))
    if TOKENIZER in exclude:
        return differences

    are_folders = reference.gguf is None and actual.gguf is None
    if not all(has_own):
        if has_own[0]:
            differences.append(differs("the actual has none"))
        elif has_own[1]:
            differences.append(Difference(TOKENIZER, HARMLESS, "the reference has none to compare it with"))
        return [*differences, *(id_differences(reference, actual, (None, None)) if are_folders else ())]
    if are_folders:
        return [*differences, *_between_folders(reference, actual, templates)]
    if reference.gguf is not None and actual.gguf is not None:
        return [*differences, *_between_files(read_gguf_tokenizer(reference), read_gguf_tokenizer(actual), templates)]
    return [*differences, *_between_folder_and_file(reference, actual, templates)]


def _folder(checkpoint: Checkpoint) -> Path:
    assert checkpoint.folder is not None
    return checkpoint.folder


def _has_tokenizer(checkpoint: Checkpoint) -> bool:
    return has_tokenizer(checkpoint) if checkpoint.gguf is None else has_vocabulary(checkpoint)


def _templates(checkpoint: Checkpoint) -> dict[str, str]:
    if checkpoint.gguf is not None:
        return templates_in(checkpoint)
    try:
        return chat_templates(_folder(checkpoint))
    except (KeyError, TypeError):
        raise ValueError(f"the chat_template of {checkpoint.label} is a list, but not of names and templates") from None


def _in_special_ids(reference: Tokenization, actual: Tokenization, templates: dict[str, str]) -> Iterator[Difference]:
    yield from framing_differences(reference, actual)
    yield from variable_differences(reference, actual, "".join(templates.values()))


def _between_folders(reference: Checkpoint, actual: Checkpoint, templates: dict[str, str]) -> Iterator[Difference]:
    folders = _folder(reference), _folder(actual)
    is_copy = tokenizer_files(folders[0]) == tokenizer_files(folders[1])
    # Loading a tokenizer imports transformers, and most quantizers copy its files.
    if is_copy and all(stated_ids(reference, kind) == stated_ids(actual, kind) for kind in ("bos", "eos")):
        return
    first, second = map(read_tokenizer, folders)
    if first is None or second is None:
        if first is not None:
            yield differs("the actual's cannot be loaded")
        elif not is_copy:
            yield Difference(TOKENIZER, NOT_COMPARED, "its files differ, and the reference's cannot be loaded here")
        yield from id_differences(reference, actual, (None, None))
        return

    expected, found = first.tokenization, second.tokenization
    if difference := vocabulary_difference(expected, found):
        yield difference
    else:
        yield from behaviour_differences(first, second)
    yield from _in_special_ids(expected, found, templates)
    yield from id_differences(reference, actual, (expected.named.get("eos"), found.named.get("eos")))


def _between_files(reference: GgufTokenizer, actual: GgufTokenizer, templates: dict[str, str]) -> Iterator[Difference]:
    expected, found = reference.tokenization, actual.tokenization
    if difference := vocabulary_difference(expected, found) or _splitting_of_files(reference, actual):
        yield difference
    yield from _in_special_ids(expected, found, templates)
    yield from end_difference(Ends(reference.ends, reference.stops), Ends(actual.ends, actual.stops))


def _splitting_of_files(reference: GgufTokenizer, actual: GgufTokenizer) -> Difference | None:
    changed = [key for key, value in reference.splitting_keys.items() if actual.splitting_keys[key] != value]
    if not changed:
        return None
    first, second = reference.encoder(), actual.encoder()
    if first is None or second is None:
        return differs(
            f"{changed[0]} is {contrast(*(side.splitting_keys[changed[0]] for side in (reference, actual)))}"
        )
    if difference := _in_patterns(reference.vocabulary.splitting, actual.vocabulary.splitting):
        return difference
    tokens = reference.tokenization.tokens
    special = [tokens[number] for number in sorted(reference.tokenization.special & actual.tokenization.special)[-3:]]
    texts = [PROBE, *(f"{token} The cat" for token in special), *vocabulary_as_texts(reference.tokenization)]
    return splitting_difference(first, second, texts, tokens)


def _in_patterns(reference: PreTokenizer | None, actual: PreTokenizer | None) -> Difference | None:
    """A small vocabulary may give two patterns the same ids on every probe, though not on every text."""
    if reference is None or actual is None:
        return None
    if reference.steps.pre_tokenize_str(PROBE) == actual.steps.pre_tokenize_str(PROBE):
        return None
    return differs(f"tokenizer.ggml.pre is {contrast(reference.name, actual.name)}")


def _between_folder_and_file(
    reference: Checkpoint, actual: Checkpoint, templates: dict[str, str]
) -> Iterator[Difference]:
    folder, file = (reference, actual) if reference.gguf is None else (actual, reference)
    in_file = read_gguf_tokenizer(file)
    try:
        own = load_tokenizer(folder)
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        yield Difference(TOKENIZER, NOT_COMPARED, cause_of(error).partition(". Use ")[0].removesuffix("."))
        return

    size = len(in_file.vocabulary.tokens)
    in_folder = _tokenization_of(own)
    tokenizations = [in_folder, in_file.tokenization]
    ends = [ends_of_folder(folder, in_folder.named.get("eos"), size), Ends(in_file.ends, in_file.stops)]
    difference = vocabulary_difference(in_folder, in_file.tokenization, size)
    if difference := difference or _splitting_in_llama_cpp(own, in_folder, in_file, templates):
        yield difference._replace(detail=difference.detail if file is actual else f"in the GGUF, {difference.detail}")
    if file is reference:
        tokenizations.reverse()
        ends.reverse()
    yield from _in_special_ids(tokenizations[0], tokenizations[1], templates)
    yield from end_difference(*ends)


def _tokenization_of(tokenizer: ModelTokenizer) -> Tokenization:
    ids = tokenizer.ids
    return Tokenization(
        tokens={number: token for token, number in ids.items()},
        special=frozenset(ids[token] for token in tokenizer.added),
        before=tokenizer.before,
        after=tokenizer.after,
        named={kind: ids[token] for kind, token in tokenizer.names.items() if token in ids},
        merges=None if tokenizer.byte_level is None else [" ".join(pair) for pair in tokenizer.merges],
    )


def _splitting_in_llama_cpp(
    own: ModelTokenizer, in_folder: Tokenization, in_file: GgufTokenizer, templates: dict[str, str]
) -> Difference | None:
    """By the checks that an export must pass, and on words from the whole vocabulary."""
    vocabulary = in_file.vocabulary
    encode = in_file.encoder()
    if encode is None:
        kind = " ".join(str(in_file.splitting_keys[f"tokenizer.ggml.{key}"]) for key in ("model", "pre"))
        return Difference(TOKENIZER, NOT_COMPARED, f"fewbits cannot imitate how llama.cpp splits text for {kind}")
    if (vocabulary.splitting is None) != (own.byte_level is None):
        return differs("it is of another kind")
    if own.byte_level is not None:
        needed = known_like(own.byte_level.pre_tokenizer, own.byte_level.model.ignore_merges)
        if difference := _in_patterns(needed, vocabulary.splitting):
            return difference
    chats = [tokenizer_check.Chat(text, text) for text in sample_chats(templates, own.names, own.added)]
    if cause := tokenizer_check.difference(own, vocabulary, chats):
        return differs(f"llama.cpp does not follow the {cause}")
    # For the sake of a chat's ids, a file may leave the space before a plain text to its user.
    lead = " " if chats and prefixes_space(own) and not vocabulary.prefixes_space else ""
    texts = vocabulary_as_texts(in_folder)
    return splitting_difference(own.encode, lambda text: encode(lead + text), texts, in_folder.tokens)
