import re
from pathlib import Path

from setuptools import find_packages, setup

HERE = Path(__file__).parent
VERSION = re.findall(r'__version__ = "(.+)"', (HERE / "yolo_data/__init__.py").read_text())[0]
NVIMGCODEC = (
    "nvidia-nvimgcodec-cu{cuda}[nvjpeg]>=0.9.0.20; "
    "sys_platform == 'linux' and python_version >= '3.9' and python_version < '3.15'"
)
OLD_LMDB = "lmdb<2; python_version < '3.9'"  # Later ones install there, but do not import.
PYARROW = "pyarrow>=15"  # Older ones cannot check the pages of a Parquet file.
# CI runs the tests on each lower bound, so it must be a version that exists. See .ci/oldest.py.
EXTRAS = {
    "albumentations": ["albumentations>=2; python_version >= '3.9'"],
    "eval": ["faster-coco-eval>=1.7.2", "pycocotools>=2.0.7"],
    "heic": ["pillow-heif>=0.16"],
    "multimodal": [
        "lmdb>=1.4",
        OLD_LMDB,
        "lz4>=4",
        "msgpack>=1",
        PYARROW,
        "transformers>=4.30",
    ],
    "parquet": [PYARROW],
    "s3": ["s3fs>=2023.12.1"],
    "service": [PYARROW],
    "tiff": ["imagecodecs>=2023.3.16", "tifffile>=2023.7.10"],
    "ray": ["cryptography>=3.1", PYARROW, "ray>=2.10"],
}

setup(
    name="yolo_data",
    version=VERSION,
    description="A fast data pipeline for object detection, with boxes that are right",
    long_description=(HERE / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    keywords=["object detection", "data loader", "augmentation", "YOLO", "DETR", "PyTorch", "IPU"],
    classifiers=[
        "Development Status :: 4 - Beta",
        "Intended Audience :: Developers",
        "Intended Audience :: Science/Research",
        "Operating System :: MacOS",
        "Operating System :: POSIX :: Linux",
        "Programming Language :: Python :: 3 :: Only",
        "Programming Language :: Python :: 3.8",
        "Programming Language :: Python :: 3.11",
        "Topic :: Scientific/Engineering :: Image Recognition",
        "Typing :: Typed",
    ],
    python_requires=">=3.8",
    packages=[*find_packages(include=["yolo_data", "yolo_data.*"]), "yolo_data.configs"],
    package_dir={"yolo_data": "yolo_data", "yolo_data.configs": "configs"},
    package_data={"yolo_data": ["py.typed", "templates/*.html"], "yolo_data.configs": ["*.yaml"]},
    install_requires=[
        "defusedxml>=0.7.1",
        "fsspec>=2023.12.1",
        "Jinja2>=3.0.0",
        "llvmlite>=0.39",
        "numba>=0.56.4",
        "numpy>=1.19.5",
        "opencv-python-headless>=4.11.0.86",  # Older ones miss that a JPEG is cut short.
        "Pillow>=10.1",
        "psutil>=5.8",
        "PyYAML>=5.4",
        "requests>=2.25",
        "simplejpeg>=1.7.3",
        "torch>=2.0.1",
        "torchvision>=0.15.2",
        "tqdm>=4.60",
        "urllib3>=1.26",
        "yacs>=0.1.8",
    ],
    extras_require={
        **EXTRAS,
        "gpu": [NVIMGCODEC.format(cuda=13)],
        "gpu-cu12": [NVIMGCODEC.format(cuda=12)],
        "ultralytics": ["ultralytics>=8.4.190"],  # `make test` installs it apart, for its OpenCV.
        "docs": ["mkdocs>=1.6,<2", "mkdocs-material>=9.5", "mkdocstrings[python]>=0.26"],
        "dev": [
            *sorted({package for packages in EXTRAS.values() for package in packages}),
            "accelerate",
            "cryptography",
            "import-linter>=2.18",
            "lightning",
            "mypy",
            NVIMGCODEC.format(cuda=13),  # Without a GPU, tests use its CPU backend.
            "pytest",
            "pytest-timeout",
            "pytest-xdist",
            "ruff",
            "scipy",  # For the loss of Hugging Face's DETR.
            "torchdata",
            "types-defusedxml",
            "types-PyYAML",
            "types-requests",
            "types-tqdm",
        ],
    },
    entry_points={"console_scripts": ["yolo-data = yolo_data.cli:main"]},
)
