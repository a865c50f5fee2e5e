import pytest

import jaxflow as jf

READERS = "read_csv read_text_lines read_tfrecord read_npy read_idx read_image_folder decode_image"


@pytest.mark.parametrize("reader", READERS.split())
@pytest.mark.parametrize("url", ["memory://bucket/data", "memory://bucket/*.part"])
def test_a_url_is_not_called_a_missing_file(reader, url):
    with pytest.raises(jf.ArgumentError, match=r"memory://bucket/.* is a URL"):
        getattr(jf.io, reader)(url)
