"""The manual's snippets, with each system's tiny run for a model and tiny stand-ins for the Hub's.

Python runs as it stands, except that long trainings are cut to two steps. So do commands, except that `hf-rlft run` is
checked as far as training would begin.
"""

import ast
import re
import shlex
import shutil

import pytest
from PIL import Image

from hf_rlft import __version__, api
from hf_rlft.cli import main
from hf_rlft.runs.configs import build_configs
from hf_rlft.tokens.text import learn_tokenizer
from scripts import docs_reference
from tests import tiny
from tests.conformance.conftest import CASES
from tests.geo import scenes
from tests.launching import ROOT
from tests.tokens import tokenizers_of_text

DOCS = ROOT / "docs"
# `make docs` checks the links of all the other pages.
OUTSIDE_THE_SITE = [ROOT / "README.md", ROOT / "CONTRIBUTING.md"]
# The commands of results.md take hours, on data that is not here.
PAGES = [*OUTSIDE_THE_SITE, *sorted({*DOCS.glob("*.md"), *DOCS.glob("tutorials/*.md")} - {DOCS / "results.md"})]
# Any other page is of the system that it is named for, or else of motion.
CASE_OF = {"motion-language": "motion_captioning", "trl": "text", "environment": "online_dt"}


def save_lm(path, case):
    tokenizer = learn_tokenizer(["The weather is", "My dog"], lowercase=False)
    tokenizer.save_pretrained(path)
    tiny.model("gpt2", vocab_size=len(tokenizer), pad_token_id=0).save_pretrained(path)


def save_lm_of_bytes(path, case):
    tokenizers_of_text.tokenizer("byte-level").save_pretrained(path)
    tokenizers_of_text.model("byte-level").save_pretrained(path)


def copy_run(path, case):
    shutil.copytree(case.unbroken, path)


def run_with_clip(path, case):
    reading = {"encoder": "openai/clip-vit-base-patch32", "encoder_features": "pooled", "edge_depth": 0}
    main(case.command(path, "--gasp.sight_size", 0, *(f"--prepare.{key}={value}" for key, value in reading.items())))


def link_data(path, case):
    path.symlink_to(case.recipe["data"])


STAND_INS = {
    r"outputs/(?!with_clip)[\w-]+": copy_run,
    r"path/to/\w+|my_takes": link_data,
    r"(?<=load_from_disk\(\")prepared": lambda path, case: main(
        ["prepare", case.system, case.recipe["data"], "--output_dir", str(path)]
    ),
    r"distilbert/distilgpt2": save_lm,
    r"HuggingFaceTB/SmolLM2-135M(?=\")": save_lm_of_bytes,
    r"openai/clip-vit-base-patch32": lambda path, case: scenes.save_clip(path),
    r"outputs/with_clip": run_with_clip,
    r"aerial\.tif": lambda path, case: scenes.landscape(0, 320).save(path),
    r"photo\.jpg": lambda path, case: Image.effect_noise((32, 32), 50).save(path),
    r"documents\.csv": lambda path, case: path.write_text("document\nAda: Shall we meet?\n"),
}


def blocks(page, *languages):
    return re.findall(rf"^```({'|'.join(languages)})\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def commands(block):
    for line in block.replace("\\\n", " ").splitlines():
        if found := re.search(r"(?:^hf-rlft|-m hf_rlft) (.*?)'?$" if "SBATCH" in block else r"hf.rlft (\w+.*)", line):
            yield shlex.split(found[1], comments=True)


def check_only(recipe, system, output_dir, *options):
    build_configs(recipe, system, output_dir)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python", "bash")], ids=lambda page: page.stem)
def test_the_snippets_of_a_page_work(page, cases, tmp_path, monkeypatch):
    case = cases(CASE_OF.get(page.stem, page.stem if page.stem in CASES else "motion"))
    monkeypatch.chdir(tmp_path)
    snippets = blocks(page, "python", "bash")
    for pattern, make in STAND_INS.items():
        for name in set(re.findall(pattern, "".join(block for _, block in snippets))):
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            make(tmp_path / name, case)
    monkeypatch.setattr("hf_rlft.runs.pipeline.run_recipe", check_only)

    names = {"__name__": "__main__"}
    for language, block in snippets:
        if language == "python":
            exec(compile(re.sub(r"\bmax_steps=\d{2,}", "max_steps=2", block), str(page), "exec"), names)
        for words in commands(block) if language == "bash" else []:
            main([word.replace("RECIPE", f"{case.system}/small") for word in words])


@pytest.mark.parametrize("page", OUTSIDE_THE_SITE, ids=lambda page: page.stem)
def test_a_page_links_only_to_what_is_there(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings], path


@pytest.mark.parametrize("system", api.SYSTEMS)
def test_the_readme_leads_to_each_systems_page(system):
    assert f"(docs/{system}.md)" in (ROOT / "README.md").read_text()


def test_each_message_of_troubleshooting_is_in_the_source():
    sources = [path.read_text() for path in (ROOT / "hf_rlft").rglob("*.py")]
    headings = re.findall(r"^### (.*)", (DOCS / "troubleshooting.md").read_text(), re.MULTILINE)
    fragments = [heading.strip("`").strip() for heading in headings]
    assert fragments

    missing = [fragment for fragment in fragments if not any(fragment in source for source in sources)]
    # Parsing is slow, so it is only for a message that is written over several lines.
    nodes = (node for source in sources if missing for node in ast.walk(ast.parse(source)))
    texts = "\0".join(str(node.value) for node in nodes if isinstance(node, ast.Constant))
    assert [fragment for fragment in missing if fragment not in texts] == []


def test_every_key_has_help():
    configs = [config for sections in docs_reference.key_sections().values() for config in sections]
    keys = {f"{config.__name__}.{key.name}": key for config in configs for key in docs_reference.our_keys(config)}

    assert {"Recipe.seed", "GRPOConfig.fast_path"} <= keys.keys() and "GRPOConfig.top_k" not in keys
    assert [name for name, key in keys.items() if not key.metadata.get("help")] == []


@pytest.mark.parametrize("package", docs_reference.PACKAGES.values())
def test_every_exported_name_has_a_docstring(package):
    assert [
        name for name, thing in docs_reference.exports(package).items() if not docs_reference.docstring(thing)
    ] == []


def test_the_citation_is_of_this_version():
    assert f"\nversion: {__version__}\n" in (ROOT / "CITATION.cff").read_text()
