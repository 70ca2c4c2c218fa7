import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dselect.cli import shapes
from dselect.cli.shapes import read_shapes
from dselect.cli.sizes import Shape

pytestmark = pytest.mark.filterwarnings("ignore:.*skipped the comment")

EXPECTED = [Shape(1024, 16, 64), Shape(35, 8457, 2048)]


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("shapes") / "shapes.csv"

    def read(content, *ignored_columns):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_shapes([str(path)], ignored_columns)

    return read


@pytest.mark.parametrize(
    "arguments",
    [
        ["1024,16,64", "35x8457X2048", "1024, 16, 64"],
        ["1024", "16", "64", "35", "8457", "2048"],
        ["1024,", "16,", "64", "35 8457 2048"],
    ],
)
def test_arguments_are_shapes_in_order_without_repeats(arguments):
    assert read_shapes(arguments) == EXPECTED


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("1,2", "three sizes"),
        ("512", "three sizes"),
        ("0,1,1", "m is '0', but must be at least 1"),
        ("1,-2,3", "n is '-2', but must be at least 1"),
        ("1,2,99999999999", "at most 2147483647"),
        ("1,2,3.5", "whole number"),
        ("missing.csv", "neither a shape"),
    ],
)
def test_a_bad_argument_says_what_is_wrong(argument, message):
    with pytest.raises(ValueError, match=message):
        read_shapes([argument])


@pytest.mark.parametrize(
    "content",
    [
        "m,n,k\n1024,16,64\n35,8457,2048",
        "\ufeffM, N, K\r\n1024, 16, 64\r\n\r\n35, 8457, 2048\r\n,,\r\n",
        "sep=;\rk;note;m;n\r64;a, b;1.024;16\r2.048;;35,0;8 457\r",
        'name,m,n,k\n"two\nlines","1,024",16.0,6.4E+01\nb,35,8457,2048\nTotal,1059,8473,2112\n',
        "Sizes m n k of my model\n\nM (rows)\tN\tK\n1024\t16\t64\n# later\nm\tn\tk\n35\t8457\t2048\nEnd\n",
        "| m | n | k |\n|---|---|---|\n| 1024 | 16 | 64 |\n| 35 | 8457 | 2048 |\n",
        "   m     n     k\n1024    16    64\n  35  8457  2048\n",
        "# m n k\n1024 16 64\n35 8457 2048\n",
        "m,n,k\n1024,16,64\n\nlayer,k,n,m\nfc,2048,8457,35\n",
        "m,n,k,type\n1024,016,064,forward\n035,8457,2048,backward\n",
        "1024,16,64\n35,8457,2048\n1024,16,64\n",
        "My layers\n1.024;16;64;\n35;8.457;2.048;\n",
        "1.024E+03,16.0,64\n35,8457,2048\n",
        "Layers for batch sizes 1, 8, 32\nm,n,k\n1024,16,64\n35,8457,2048\n",
        "ResNet 50, batch 32, 224 px\nm,n,k\n1024,16,64\n35,8457,2048\n",
        "m\tn\tk\n1024\t16\t64\n35\t8457\t2048\n".encode("utf-16"),
        "m,n,k\n1024,16,64\n35,8457,2048\n".encode("utf-16-be"),
        "couche,m,n,k\nentrée,1024,16,64\ncachée,35,8457,2048\n".encode("cp1252"),
        "m;n;k\n1\xa0024;16;64\n35;8\xa0457;2\xa0048\n".encode("cp1252"),
        "layer,m,n,k\nmean,1024,16,64\nsum,35,8457,2048\nAverage,529.5,4236.5,1056\n",
        "A,B,m,n,k\nf16:row,f16:column,1024,16,64\nf16:row,f16:row,35,8457,2048\nJan 2, 2024 10:00\n",
    ],
)
def test_files_are_read_as_people_save_them(read, content):
    assert read(content) == EXPECTED


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no header with columns m, n and k"),
        ("m,n\n1,2\n", "no header with columns m, n and k"),
        ("m,n,k\n", "no shapes"),
        ("m,n,k,K\n1,2,3,4\n", "two columns are called k"),
        ("m,n,k\n1,2,3\n1,2\n", "line 3: k is empty"),
        ("m,n,k\n#DIV/0!,2,3\n4,5,6\n", "line 2: m is '#DIV/0!'"),
        ("m,n,k\n1,nan,3\n", "line 2: n is 'nan'"),
        ("m;n;k\n1;2;9.000\n", "ambiguous: write 9 or 9000"),
        ("m,n,k\n1,024,16,64\n", "line 2: .* more cells than the header"),
        ("m,n,k,note\n4,096,512,256\n", "line 2: a comma seems to have split a size"),
        ("m,n,k,B,batch_size\n1,2,3,4,5\n", "b and batchsize could both be the batch"),
        ('m,n,k,note\n1,2,3,"open\n4,5,6,x\n', "open quote"),
        ("layer,m,n,k\nqkv,8,16,32\nmlp;64;128;256\n", "line 3: its sizes are not under m, n and k"),
        ("m,n,k,layer\n8,16,32,qkv\nmlp 64x128x256\n", "line 3: its sizes are not under m, n and k"),
        ("qkv,8,16,32\nlayer,m,n,k\nmlp,64,128,256\n", "no header .* above its sizes"),
        ("layer,m,n,k\nqkv,8,16,32\nmlp;1.024;128;256\n", "line 3: its sizes are not under m, n and k"),
        ("layer,m,n,k\nqkv,8,16,32\nmlp (M=64 N=128 K=256)\n", "line 3: its sizes are not under m, n and k"),
        ("m,n,batch\n1,2,3\n", "no header with columns m, n and k"),
        ("#DIV/0!,2,3\n4,5,6\n", "no header with columns m, n and k"),
        ("m,n,k,dtype\n1,2,3,int8\n", "line 2: 'int8' is not one of float16.*--dtype"),
        ("m,n,k,type\n1,2,3,int8\n", "line 2: 'int8' is not one of float16"),
        ("N K M\n1024,256,64\n", "no header with columns m, n and k"),
        ("batch,m,n,k\n0,1,2,3\n", "line 2: batch is '0'.*--batch"),
        (b"PK\x03\x04", "save it as CSV"),
        pytest.param(" " * (shapes.MAX_FILE_BYTES + 1), "limit of 4 MiB", id="too large"),
    ],
)
def test_a_bad_file_names_the_line_and_the_cause(read, content, message):
    with pytest.raises(ValueError, match=message):
        read(content)


def test_batch_and_dtype_are_read_unless_an_option_takes_their_place(read):
    text = "Batch size,M,N,K,data_type\n16,1,2,3,torch.float16\n,1,2,3,FP64\n"
    assert read(text) == [Shape(1, 2, 3, 16, "float16"), Shape(1, 2, 3, 1, "float64")]
    assert read(text.replace("FP64", "int8"), "batch", "dtype") == [Shape(1, 2, 3)]


@pytest.mark.parametrize(
    "content",
    [
        "m,n,k,a_type,c_type,batch_count\n1,2,3,f16_r,f32_r,4\n",
        "m,n,k,out_dtype,in_dtype,num_batches\n1,2,3,fp32,<class 'numpy.float16'>,4\n",
        "m,n,k,Type,B\n1,2,3,half,4\n",
        "m,n,k\nm,n,k,dtype,batch\n1,2,3,fp16,4\n",
    ],
)
def test_batch_and_dtype_are_found_under_other_tools_names(read, content):
    assert read(content) == [Shape(1, 2, 3, 4, "float16")]


def test_a_skipped_row_that_holds_sizes_is_mentioned(read):
    with pytest.warns(RuntimeWarning, match="skipped the comment, title or total on line 3, 6, 7"):
        found = read("layer,m,n,k\na,1,2,3\n#b,4,5,6\n# a remark\nc,7,8,9\nTotal,8,10,12\nd;1;half;2;3\n")
    assert found == [Shape(1, 2, 3), Shape(7, 8, 9)]


def test_too_many_shapes_are_refused(read):
    with pytest.raises(ValueError, match="more than 10000 shapes"):
        read("m,n,k\n" + "".join(f"{m},1,1\n" for m in range(1, shapes.MAX_SHAPES + 2)))


def test_deepbench_is_read_whole(shared_data):
    assert read_shapes([str(shared_data / "deepbench_gemm_problems.csv")])[0] == Shape(1760, 16, 1760)


@given(
    rows=st.lists(st.tuples(*[st.integers(1, 2**31 - 1)] * 3), min_size=1, max_size=5, unique=True),
    order=st.permutations(range(3)),
    delimiter=st.sampled_from(",;\t| "),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"]),
    spelling=st.sampled_from(["{}", '"{}"', "{}.0", " {} ", "{:_}", "{:.9e}"]),
)
def test_any_dialect_gives_the_same_shapes(read, rows, order, delimiter, newline, encoding, spelling):
    table = ["mnk", *([spelling.format(size) for size in row] for row in rows)]
    text = newline.join(delimiter.join(row[column] for column in order) for row in table)
    assert read(text.encode(encoding)) == [Shape(*row) for row in rows]


@settings(max_examples=300)
@given(
    st.sampled_from([b"", b"m,n,k\n", b"m;n;k\n1;2;", b"m n k\n1 2 3\n"]),
    st.binary() | st.text("0123456789,;.eE+-\"'# \n\0²٣").map(str.encode) | st.text().map(str.encode),
)
def test_any_bytes_give_shapes_or_an_error_that_names_the_file(read, start, rest):
    try:
        found = read(start + rest)
    except ValueError as error:
        assert "shapes.csv" in str(error)
    else:
        assert found and all(min(shape[:4]) >= 1 for shape in found)
