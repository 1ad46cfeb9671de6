"""Names that show one source, and names that only look as if they did."""

import numpy as np
import pytest

from yolo_data import from_records
from yolo_data.index import relatives_by_name
from yolo_data.index.groups import NO_SOURCE, source_ids

HASHES = ("f2332c8122d766057ea441ac7d49a407", "d535e0c5b1813a82dafc84012f5fbf6d")


def named(*names):
    """Return an index of images that are never read."""
    records = [
        {"image": f"/data/{name}.jpg", "size": (200, 100), "boxes": [], "classes": []}
        for name in names
    ]
    return from_records(records, ["thing"], verbose=False)


@pytest.mark.parametrize(
    ("first", "relative", "stranger"),
    [
        (f"7_jpg.rf.{HASHES[0]}", f"7_jpg.rf.{HASHES[1]}", f"8_jpg.rf.{HASHES[0]}"),
        (f"7_jpg.rf.{HASHES[0]}", "7", "8"),
        (f"a_mp4-1_jpg.rf.{HASHES[0]}", f"a_mp4-25_jpg.rf.{HASHES[1]}", "b_mp4-1"),
        ("scene1_0_0_200_100", "scene1_160_0_360_100", "scene2_0_0_200_100"),
        ("scene_1_0_0_512_512", "scene_1_410_0_922_512", "scene_2_0_0_512_512"),
        ("P1142__1024__0___824", "P1142__0.5__824___0", "P1143__1024__0___824"),
        ("map_x0_y512", "map_x512_y0", "town_x0_y512"),
        ("map_r0_c1", "map_row2_col3", "town_r0_c1"),
        ("scan4_slice_10", "scan4_slice_11", "scan5_slice_10"),
        ("beach_frame0001", "Beach_Frame_20", "town_frame0001"),
        ("beach/frame_000001", "beach/frame_000900", "town/frame_000001"),
        ("frame_1_video3", "frame_2_video3", "frame_1_video4"),
        ("video-ab-frame-000108-xyz", "video-ab-frame-000200-uvw", "video-cd-frame-000108-xyz"),
        ("video3_0001", "video3_0002", "video4_0001"),
        ("clip_03_f001", "clip_03_f002_0_0_200_100", "clip_04_f001"),
        ("a.mov#t=0.5", "a.mov#t=12", "b.mov#t=0.5"),
        ("video01/0001", "video01/0002", "video02/0001"),
        ("videos/beach/0001", "videos/beach/0002", "videos/town/0001"),
        ("MOT17-02/img1/000001", "MOT17-02/img1/000002", "MOT17-04/img1/000001"),
        ("3fa9c1b0-a_frame1", "20481177-a_frame2", "9d04e6c2-b_frame1"),
        ("3fa9c1b0-frame1", "3fa9c1b0-frame2", "9d04e6c2-frame1"),
        ("20240101-frame1", "20240101-frame2", "20240102-frame1"),
        ("train-0.tar/a_frame1", "train-1.tar/a_frame2", "train-0.tar/b_frame1"),
    ],
)
def test_names_show_one_source(first, relative, stranger):
    ids = source_ids(named(first, relative, stranger))
    assert NO_SOURCE != ids[0] == ids[1] != ids[2]


@pytest.mark.parametrize(
    "pattern",
    [
        *("00000029483{}", "IMG_000{}", "BloodImage_0003{}", "2007_00145{}", "image ({})"),
        *("COCO_val2014_00000000004{}", "IMG_20200101_12000{}", "n01440764_1{}", "DSC0{}"),
        *("2020_10_12_13_54_5{}", "cam_2020-01-02-03-04-0{}", "0000002_00005_d_000001{}"),
        *("ceramic_tile_{}", "pizza_slice_{}", "wireframe_{}", "paper_clip_{}", "covid19_{}"),
        *("david_1_{}", "cats/{}", "videos/images/{}", "frames/train/{}", "batch1/{}"),
        "3fa9c1b{}-image",
    ],
)
def test_numbered_photographs_are_not_relatives(pattern):
    assert (source_ids(named(*map(pattern.format, range(3)))) == NO_SOURCE).all()


def test_relatives_are_found_across_the_folders_of_splits():
    train = named("train/images/1", "train/images/a_frame1", "train/images/a_frame2")
    val = named("valid/images/b_frame1", "valid/images/a_frame3", "valid/images/1")
    assert relatives_by_name(train, val).tolist() == [[1, 1]]


def test_splits_that_each_number_their_own_frames_are_not_relatives():
    train, val = named("train/frame_1", "train/frame_2"), named("val/frame_2", "val/frame_3")
    assert np.shape(relatives_by_name(train, val)) == (0, 2)
