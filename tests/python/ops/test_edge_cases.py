"""Small models that engines get wrong, each with the value that the spec gives it."""

import numpy as np
import pytest
from support.one_node import assert_right, freeze
from support.text_models import f32, i64, ints, ones, text_model

INF, NAN = np.inf, np.nan
BIG = 2**60 + 1  # a double cannot hold it
LOWEST, HIGHEST = -(2**63), 2**63 - 1


def case(name, opset, body, feeds, slack=0, **outputs):
    return pytest.param(opset, body, feeds, outputs, slack, id=name)


def ramp(*shape):
    return np.arange(1, np.prod(shape) + 1, dtype=np.float32).reshape(shape)


def zeros(*shape):
    return np.zeros(shape, np.float32)


def lstm_on_ones(steps):
    """The hidden state when every gate sees 1 at every step."""
    gate, cell = 1 / (1 + np.exp(-1)), 0
    for _ in range(steps):
        cell = gate * cell + gate * np.tanh(1)
    return gate * np.tanh(cell)


COUNTING_BODY = "body = b (int64 n, bool c) => (bool more, int64 o) { more = Identity (c) o = Identity (n) }"

# fmt: off
GEOMETRY = [
    # The fifth coordinate, 4.5 * 20 / 6 - 0.5, is exactly 14.5.
    case("resize_nearest_tie", 13,
         ints("s", [1, 1, 1, 6]) + 'y = Resize <mode="nearest", nearest_mode="round_prefer_ceil"> (x, , , s)',
         {"x": ramp(1, 1, 1, 20) - 1}, y=f32([[[[1, 5, 8, 11, 15, 18]]]])),
    case("resize_nearest_tie_to_floor", 13, ints("s", [6]) + "y = Resize (x, , , s)",
         {"x": ramp(20) - 1}, y=f32([1, 4, 8, 11, 14, 18])),
    # What a ceil_mode window covers past the padded input is not padding, and is never counted.
    case("average_pool_overhang", 18,
         "y = AveragePool <kernel_shape=[2], strides=[2], ceil_mode=1, count_include_pad=1> (x)",
         {"x": ramp(1, 1, 5)}, y=f32([[[1.5, 3.5, 5]]])),
    case("pool_window_never_starts_in_the_padding", 22,
         "y = MaxPool <kernel_shape=[2], strides=[2], pads=[1, 1], ceil_mode=1> (x)",
         {"x": -ramp(1, 1, 3)}, y=f32([[[-1, -2]]])),
    case("pad_reflect_wider_than_axis", 20, ints("p", [0, 2, 0, 0]) + 'y = Pad <mode="reflect"> (x, p)',
         {"x": ramp(3, 2)}, y=f32([[1, 2, 1, 2], [3, 4, 3, 4], [5, 6, 5, 6]])),
    case("pad_wrap_wider_than_axis", 20, ints("p", [3, 4]) + 'y = Pad <mode="wrap"> (x, p)',
         {"x": ramp(2)}, y=f32([2, 1, 2, 1, 2, 1, 2, 1, 2])),
    # With output_shape and no auto_pad, the odd element is cropped from the start.
    case("conv_transpose_output_shape", 11,
         "w = Constant <value = float[1, 1, 3] {1, 1, 1}> ()"
         "y = ConvTranspose <strides=[2], output_shape=[6]> (x, w)",
         {"x": ramp(1, 1, 3)}, y=f32([[[1, 3, 2, 5, 3, 3]]])),
    # Explicit zeros take part in a maximum; a pool's own padding does not.
    case("pad_then_max_pool", 13,
         ints("p", [0, 0, 1, 1, 0, 0, 1, 1]) + "t = Pad (x, p)"
         "y = MaxPool <kernel_shape=[3, 3], strides=[3, 3]> (t)",
         {"x": -ramp(1, 1, 4, 4)}, y=zeros(1, 1, 2, 2)),
    # An even window reaches one channel further up than down.
    case("lrn_of_even_size", 13, "y = LRN <size=2, alpha=2.0, beta=1.0, bias=0.0> (x)",
         {"x": ramp(1, 3, 1, 1)}, slack=1, y=f32([1 / 5, 2 / 13, 3 / 9]).reshape(1, 3, 1, 1)),
]

NEAREST_BELOW = 'Resize <mode="nearest", coordinate_transformation_mode="asymmetric", nearest_mode="floor">'

WHAT_EXPORTERS_MEAN = [
    # Before opset 11 a size is given as float32(size / extent).
    case("resize_scale_from_sizes", 10,
         "a = Shape (x) b = Shape (z) af = Cast <to=1> (a) bf = Cast <to=1> (b) s = Div (bf, af)"
         "t = Resize (x, s) y = Add (t, z)",
         {"x": ones(1, 1, 1, 7), "z": ones(1, 1, 1, 13)}, y=2 * ones(1, 1, 1, 13)),
    # In float32, 0.1 and 0.8 are a little too large, and 0.7 is a little too small.
    case("resize_nearest_tenth", 13, f"y = {NEAREST_BELOW} (x, , s)",
         {"x": ramp(30) - 1, "s": f32([0.1])}, y=f32([0, 10, 20])),
    case("resize_nearest_inexact_scale", 18, f"y = {NEAREST_BELOW} (x, , s)",
         {"x": ramp(1, 1, 10) - 1, "s": f32([1, 1, 0.8])}, y=f32([[[0, 1, 2, 3, 5, 6, 7, 8]]])),
    case("resize_size_from_inexact_scale", 18, f"y = {NEAREST_BELOW} (x, , s)",
         {"x": ones(40), "s": f32([0.7])}, y=ones(28)),
    case("resize_that_keeps_the_shape", 18,
         f'y = {NEAREST_BELOW} (x, , s) l = Resize <mode="linear"> (x, , s)',
         {"x": ramp(4), "s": f32([1.2])}, y=ramp(4), l=ramp(4)),
    case("resize_tie_at_inexact_scale", 13, 'y = Resize <nearest_mode="round_prefer_ceil"> (x, , s)',
         {"x": ramp(20) - 1, "s": f32([0.3])}, y=f32([1, 5, 8, 11, 15, 18])),
    case("resize_10_shrinks_to_the_element_above", 10, "y = Resize (x, s)",
         {"x": ramp(10) - 1, "s": f32([0.9])}, y=f32([0, 2, 3, 4, 5, 6, 7, 8, 9])),
    case("upsample_shrinks_to_the_element_below", 9, "y = Upsample (x, s)",
         {"x": ramp(5) - 1, "s": f32([0.8])}, y=f32([0, 1, 2, 3])),
    case("upsample_1_with_inexact_scale", 6, "y = Upsample <height_scale=1.0, width_scale=1.4> (x)",
         {"x": ramp(1, 1, 1, 5)}, y=f32([[[[1, 1, 2, 3, 3, 4, 5]]]])),
    case("resize_inexact_roi", 13,
         ints("n", [3]) + 'y = Resize <coordinate_transformation_mode="tf_crop_and_resize",'
         'nearest_mode="floor"> (x, r, , n)',
         {"x": ramp(11) - 1, "r": f32([0.7, 0.9])}, y=f32([7, 8, 9])),
    case("range_stops_before_an_inexact_limit", 11, "y = Range (a, b, c)",
         {"a": f32(1), "b": f32(1.2), "c": f32(0.1)}, slack=1, y=f32([1, 1.1])),
    # The spec ignores keepdims beside a split, but PyTorch's scripted unbind and where count on it.
    case("split_to_sequence_of_ones_drops_axis", 17,
         "s = SplitToSequence <axis=0, keepdims=0> (x, n) y = SequenceAt (s, n)",
         {"x": ramp(2, 3) - 1, "n": i64(1)}, y=f32([3, 4, 5])),
    case("other_splits_keep_the_axis", 17,
         "s = SplitToSequence <keepdims=0> (x, list) y = SequenceAt (s, n)"
         "t = SplitToSequence <keepdims=0> (x, two) z = SequenceAt (t, n)"
         "u = SplitToSequence (x, n) k = SequenceAt (u, n)",
         {"x": ramp(3), "list": i64([1, 1, 1]), "two": i64(2), "n": i64(1)},
         y=f32([2]), z=f32([3]), k=f32([2])),
]

SPOT = zeros(1, 1, 8, 8)
SPOT[..., 1, 1] = 1
FAR_FROM_SPOT = np.ones((1, 1, 8, 8), bool)
FAR_FROM_SPOT[..., :3, :3] = False

ZEROS_AND_INFINITIES = [
    # Partial convolutions test their mask for this.
    case("conv_of_zeros_is_zero", 18,
         ints("s", [1, 8, 8, 8]) + ints("k", [1, 8, 3, 3]) + "z = Constant <value_float=0.0> ()"
         "m = Expand (x, s) w = ConstantOfShape <value=float[1] {1}> (k) t = Conv <pads=[1, 1, 1, 1]> (m, w)"
         "y = Equal (t, z)",
         {"x": SPOT}, y=FAR_FROM_SPOT),
    # Weights that Where zeroed still multiply V.
    case("attention_zeroed_row_times_nan", 21,
         "z = Constant <value_float=0.0> ()"
         "s = MatMul (q, k) p = Softmax (s) n = IsNaN (p) w = Where (n, z, p) y = MatMul (w, v)",
         {"q": f32([[[NAN]]]), "k": ramp(1, 1, 2), "v": f32([[[INF, 1], [2, 3]]])}, y=f32([[[NAN, 0]]])),
    case("conv_transpose_infinite_weight", 21, "y = ConvTranspose (x, w)",
         {"x": ramp(1, 1, 2), "w": f32([[[INF, 1, 1]]])}, y=f32([[[INF, INF, 3, 2]]])),
    case("conv_transpose_output_padding_is_not_a_product", 21,
         "y = ConvTranspose <strides=[2], output_padding=[1]> (x, w)",
         {"x": ramp(1, 1, 1), "w": f32([[[NAN, 2]]])}, y=f32([[[NAN, 2, 0]]])),
    case("conv_transpose_weight_that_overflows", 21,
         "c = Constant <value = float[1, 1, 2] {1e30, 1}> () w = Mul (c, c) y = ConvTranspose (x, w)",
         {"x": ones(1, 1, 100)}, y=f32([[[INF] * 100 + [1]]])),
    case("resize_reaches_only_its_neighbours", 19,
         ints("n", [5])
         + 'y = Resize <mode="linear", coordinate_transformation_mode="align_corners"> (x, , , n)',
         {"x": f32([1, INF, 3])}, y=f32([1, INF, INF, INF, 3])),
    case("antialiasing_reaches_only_its_support", 19,
         ints("n", [4]) + 'y = Resize <mode="linear", antialias=1> (x, , , n)',
         {"x": f32([1, 1, NAN, 1, 1, 1])}, slack=1, y=f32([1, NAN, NAN, 1])),
    case("grid_sample_on_a_pixel", 20,
         'y = GridSample <align_corners=1> (x, g) c = GridSample <align_corners=1, mode="cubic"> (x, g)',
         {"x": f32([[[[1, NAN], [INF, 4]]]]), "g": f32([[[[-1, -1], [1, 1]]]])},
         y=f32([[[[1, 4]]]]), c=f32([[[[1, 4]]]])),
    case("roi_align_outside_the_image", 16, 'y = RoiAlign (x, r, i) m = RoiAlign <mode="max"> (x, r, i)',
         {"x": INF * ones(1, 1, 2, 2), "r": f32([[5, 5, 6, 6]]), "i": i64([0])},
         y=zeros(1, 1, 1, 1), m=zeros(1, 1, 1, 1)),
    # The mask is a factor of the operator's own.
    case("deform_conv_without_offsets", 19, "y = DeformConv (x, w, o, , m)",
         {"x": f32([[[[1, INF, INF]]]]), "w": ones(1, 1, 1, 1), "o": zeros(1, 2, 1, 3),
          "m": f32([[[[2, 1, 0]]]])}, y=f32([[[[2, INF, NAN]]]])),
    case("col2im_moves_an_infinity", 18, ints("i", [5]) + ints("b", [2]) + "y = Col2Im (x, i, b)",
         {"x": f32([[[1, INF, 1, 1], [1, 1, 1, 1]]])}, y=f32([[[1, INF, 2, 2, 1]]])),
]

NUMBERS = [
    case("cast_chain_is_lossy", 13, "t = Cast <to=6> (x) y = Cast <to=9> (t)",
         {"x": f32([-0.25, 0, 0.75, 1.5])}, y=np.array([False, False, False, True])),
    case("cast_fnuz_saturates", 24, "t = Cast <to=18> (x) y = Cast <to=1> (t)",
         {"x": f32([-INF, INF, 1000])}, y=f32([-240, 240, 240])),
    # Just above a tie in float16, and exactly on it once rounded to float32.
    case("cast_rounds_once", 24, "y = Cast <to=10> (x)",
         {"x": np.array([1 + 2**-11 + 2**-40])}, y=np.array([1 + 2**-10], np.float16)),
    case("layer_norm_large_mean", 17,
         "s = Constant <value = float[4] {1, 1, 1, 1}> () b = Constant <value = float[4] {0, 0, 0, 0}> ()"
         "y = LayerNormalization (x, s, b)",
         {"x": ramp(1, 4) + 39999}, slack=1, y=(ramp(1, 4) - 2.5) / (1.25 + 1e-5) ** 0.5),
    case("other_norms_with_large_mean", 24,
         "y = InstanceNormalization (x, s, b) g = GroupNormalization <num_groups=1> (x, s, b)"
         "m = MeanVarianceNormalization <axes=[2]> (x)",
         {"x": ramp(1, 1, 4) + 39999, "s": ones(1), "b": zeros(1)}, slack=1,
         y=(ramp(1, 1, 4) - 2.5) / (1.25 + 1e-5) ** 0.5, g=(ramp(1, 1, 4) - 2.5) / (1.25 + 1e-5) ** 0.5,
         m=(ramp(1, 1, 4) - 2.5) / 1.25**0.5),
    case("activations_do_not_overflow", 24, "p = Softplus (x) s = Sigmoid (x) t = Tanh (x) m = Mish (x)",
         {"x": f32([-1000, 1000])}, p=f32([0, 1000]), s=f32([0, 1]), t=f32([-1, 1]), m=f32([0, 1000])),
    case("log_sum_exp_of_extremes", 24, ints("a", [1]) + "y = ReduceLogSumExp <keepdims=0> (x, a)",
         {"x": f32([[1000, 0], [-INF, -INF], [INF, 1], [-INF, -1000]])}, y=f32([1000, -INF, INF, -1000])),
    case("nan_survives", 24,
         "r = Relu (x) a = Max (x, z) b = Min (z, x) c = Clip (x, z) m = ReduceMax (x) n = ReduceMin (x)",
         {"x": f32([1, NAN, -1]), "z": f32(0)}, r=f32([1, NAN, 0]), a=f32([1, NAN, 0]), b=f32([0, NAN, -1]),
         c=f32([1, NAN, 0]), m=f32([NAN]), n=f32([NAN])),
    case("clip_with_min_above_max", 13, "y = Clip (x, low, high)",
         {"x": f32([-5, 1, 5]), "low": f32(2), "high": f32(0)}, y=zeros(3)),
    case("half_precision_sums_do_not_stall", 24, "y = ReduceSum (x) m = MatMul (x, x) a = ReduceMean (x)",
         {"x": np.ones(5000, np.float16)},
         y=np.float16([5000]), m=np.array(5000, np.float16), a=np.float16([1])),
    case("integer_division_truncates", 24, "y = Div (x, d) m = Mod (x, d) f = Mod <fmod=1> (x, d)",
         {"x": i64([-7, 7, -7]), "d": i64([2, -2, -2])},
         y=i64([-3, -3, 3]), m=i64([1, -1, -1]), f=i64([-1, 1, -1])),
    # The spec leaves these open. Here they have a value, and never raise a signal.
    case("integer_division_never_traps", 24, "y = Div (x, d) m = Mod (x, d)",
         {"x": i64([7, LOWEST]), "d": i64([0, -1])}, y=i64([0, LOWEST]), m=i64([0, 0])),
]

LARGE_INTEGERS = [
    case("int64_keeps_all_bits", 18, "y = Abs (x) s = Sign (x)", {"x": i64([2**45, -BIG, 2**31, 7])},
         y=i64([2**45, BIG, 2**31, 7]), s=i64([1, -1, 1, 1])),
    case("neighbours_stay_apart", 24,
         ints("k", [1]) + "a = ArgMax (x) t, i = TopK (x, k) u = Unique (x) m = ReduceMean (x)",
         {"x": i64([BIG - 1, BIG + 1, BIG])},
         a=i64([1]), t=i64([BIG + 1]), i=i64([1]), u=i64([BIG - 1, BIG, BIG + 1]), m=i64([BIG])),
    case("large_power", 24, "y = Pow (x, e)", {"x": i64([3, -3]), "e": i64(39)}, y=i64([3**39, -(3**39)])),
    case("range_wider_than_int64", 24, "y = Range (a, b, c)",
         {"a": i64(-(2**62) - 1), "b": i64(2**62 + 1), "c": i64(2**62)},
         y=i64([-(2**62) - 1, -1, 2**62 - 1])),
    case("slice_with_extreme_bounds", 24, "y = Slice (x, low, high) r = Slice (x, high, low, a, step)",
         {"x": ramp(3), "low": i64([LOWEST]), "high": i64([HIGHEST]), "a": i64([0]), "step": i64([LOWEST])},
         y=ramp(3), r=f32([3])),
    case("shape_arithmetic_is_not_narrowed", 24,
         ints("b", [BIG]) + "s = Shape (x) p = Mul (s, b) y = Sub (p, b)", {"x": ones(3)}, y=i64([2 * BIG])),
    case("large_diagonal_offset", 24, "u = Trilu (x, k) l = Trilu <upper=0> (x, k)",
         {"x": ones(2, 2), "k": i64(HIGHEST)}, u=zeros(2, 2), l=ones(2, 2)),
    case("one_hot_index_is_not_narrowed", 24, "y = OneHot (x, d, v)",
         {"x": i64([2**32 + 1, 1]), "d": i64(2), "v": f32([0, 1])}, y=f32([[0, 0], [0, 1]])),
    case("int64_through_text", 24, "t = Cast <to=8> (x) y = Cast <to=7> (t)",
         {"x": i64([BIG, LOWEST])}, y=i64([BIG, LOWEST])),
]

OLD_OPSETS = [
    case("softmax_before_opset_13", 11, "y = Softmax <axis=1> (x)",
         {"x": zeros(1, 2, 2)}, y=ones(1, 2, 2) / 4),
    case("softmax_from_opset_13", 13, "y = Softmax <axis=1> (x)",
         {"x": zeros(1, 2, 2)}, y=ones(1, 2, 2) / 2),
    # An opset between two versions of an operator means the earlier one.
    case("hardmax_at_opset_12", 12, "y = Hardmax (x)", {"x": ramp(1, 2, 2)}, y=f32([[[0, 0], [0, 1]]])),
    case("broadcast_along_an_axis", 6, "y = Sub <broadcast=1, axis=0> (x, b)",
         {"x": zeros(2, 2), "b": ramp(2)}, y=f32([[-1, -1], [-2, -2]])),
    case("resize_10_has_no_half_pixel", 10, 'y = Resize <mode="linear"> (x, s)',
         {"x": ramp(2), "s": f32([2])}, y=f32([1, 1.5, 2, 2])),
    case("clip_6_defaults_to_finite_bounds", 9, "y = Clip (x)",
         {"x": f32([-INF, INF])}, y=f32([-1, 1]) * np.finfo(np.float32).max),
    case("fnuz_infinity_before_opset_24", 23, "t = Cast <to=18> (x) y = Cast <to=1> (t)",
         {"x": f32([-INF, INF, 1000])}, y=f32([NAN, NAN, 240])),
    case("reduce_mean_17_has_an_axes_attribute", 17, "y = ReduceMean <axes=[0]> (x)",
         {"x": ramp(2, 2)}, y=f32([[2, 3]])),
]

EXPERIMENTAL = [
    case("affine", 8, "y = Affine <alpha=2.0, beta=1.0> (x) d = Affine (x)",
         {"x": ramp(2)}, y=f32([3, 5]), d=ramp(2)),
    case("scale", 1, "y = Scale <scale=1.5, consumed_inputs=[0]> (x)", {"x": ramp(2)}, y=f32([1.5, 3])),
    case("scaled_tanh", 8, "y = ScaledTanh <alpha=2.0, beta=0.5> (x)",
         {"x": ramp(2)}, slack=1, y=2 * np.tanh(f32([0.5, 1]))),
    case("parametric_softplus", 8, "y = ParametricSoftplus <alpha=2.0, beta=0.5> (x)",
         {"x": f32([1, 2, 1000])}, slack=1, y=f32([1.948154, 2.6265233, 1000])),
    case("thresholded_relu_before_10", 8, "y = ThresholdedRelu <alpha=1.0> (x)",
         {"x": ramp(2)}, y=f32([0, 2])),
    case("image_scaler", 8, "y = ImageScaler <scale=0.5, bias=[1.0, 2.0]> (x) d = ImageScaler (x)",
         {"x": f32([[[[1, -0.75]], [[0.5, 1.5]]]])},
         y=f32([[[[1.5, 0.625]], [[2.25, 2.75]]]]), d=f32([[[[1, -0.75]], [[0.5, 1.5]]]])),
    # Left, top, right and bottom; then height and width.
    case("crop", 8, "y = Crop <border=[1, 0, 0, 1]> (x) s = Crop <border=[1, 2, 0, 0], scale=[1, 2]> (x)",
         {"x": ramp(1, 1, 3, 3)}, y=f32([[[[2, 3], [5, 6]]]]), s=f32([[[[8, 9]]]])),
    case("dynamic_slice", 9, "y = DynamicSlice (x, s, e) a = DynamicSlice (x, s, e, k)",
         {"x": ramp(2, 3), "s": i64([-1]), "e": i64([1000]), "k": i64([1])},
         y=f32([[4, 5, 6]]), a=f32([[3], [6]])),
    case("constant_fill", 8,
         "y = ConstantFill <shape=[2], value=1.0> () e = ConstantFill <extra_shape=[3], dtype=7> (n)"
         "s = ConstantFill <input_as_shape=1, extra_shape=[1]> (n)",
         {"n": i64([4, 5])}, y=ones(2), e=np.zeros((2, 3), np.int64), s=zeros(4, 5, 1)),
    case("constant_like", 9, "y = ConstantLike <value=3.0> (n) s = ConstantLike <shape=[1]> ()",
         {"n": i64([4, 5])}, y=i64([3, 3]), s=zeros(1)),
    case("given_tensor_fill", 8,
         "y = GivenTensorFill <shape=[2, 1], values=[1.0, 2.0]> ()"
         "l = GivenTensorFill <values=[1.0, 2.0]> (x)"
         "s = GivenTensorFill <input_as_shape=1, extra_shape=[2], values=[1.0, 2.0]> (n)",
         {"x": np.zeros(2), "n": i64([1])}, y=ramp(2, 1), l=np.float64([1, 2]), s=ramp(1, 2)),
    # An update gate of 0 keeps half of the state. The second row has ended.
    case("gru_unit", 8, "y = GRUUnit (h, g, n, t) d = GRUUnit <drop_states=1> (h, g, n, t)",
         {"h": f32([[[4], [6]]]), "g": f32([[[9, 0, 1], [9, 0, 1]]]), "n": np.int32([2, 1]),
          "t": np.int32([1])}, slack=1,
         y=f32([[[2 + np.tanh(1) / 2], [6]]]), d=f32([[[2 + np.tanh(1) / 2], [0]]])),
    case("fully_connected", 1, "y = FC (x, w, b)",
         {"x": ramp(2, 1, 2), "w": ramp(3, 2), "b": ramp(3)}, y=f32([[6, 13, 20], [12, 27, 42]])),
    case("embedding", 1, "y = Embedding <input_dim=3, weights = float[2, 3] {1, 2, 3, 4, 5, 6}> (i)",
         {"i": i64([2, 0, 2])}, y=f32([[3, 6], [1, 4], [3, 6]])),
    # The batch takes part, as it does in the operator that was promoted.
    case("mean_variance_normalization_before_9", 8,
         "y = MeanVarianceNormalization (x)"
         "c = MeanVarianceNormalization <across_channels=1, normalize_variance=0> (x)",
         {"x": ramp(2, 2, 1, 1)}, slack=1,
         y=f32([-1, -1, 1, 1]).reshape(2, 2, 1, 1), c=ramp(2, 2, 1, 1) - 2.5),
]

EMPTY = [
    case("reduce_empty_axis", 13, ints("a", [-1]) + "y = ReduceSum <keepdims=0> (x, a)",
         {"x": ones(1, 0)}, y=f32([0])),
    case("empty_reductions_give_their_identity", 24,
         "p = ReduceProd (x) a = ReduceMax (x) b = ReduceMin (x) l = ReduceL2 (x) e = ReduceLogSumExp (x)"
         "i = ReduceMax (n)",
         {"x": ones(0), "n": i64([])},
         p=f32([1]), a=f32([-INF]), b=f32([INF]), l=f32([0]), e=f32([-INF]), i=i64([LOWEST])),
    case("empty_inner_size", 24, 'y = MatMul (a, b) g = Gemm (a, b, c) e = Einsum <equation="ij,jk"> (a, b)',
         {"a": ones(2, 0), "b": ones(0, 3), "c": ramp(3)},
         y=zeros(2, 3), g=f32([[1, 2, 3]] * 2), e=zeros(2, 3)),
    case("conv_without_channels", 24, "y = Conv (x, w, b)",
         {"x": ones(1, 0, 2), "w": ones(2, 0, 1), "b": ramp(2)}, y=f32([[[1, 1], [2, 2]]])),
    case("max_pool_no_window_fits", 18,
         "y = MaxPool <kernel_shape=[3]> (x) m, i = MaxPool <kernel_shape=[3]> (x)",
         {"x": ramp(1, 1, 2)}, y=ones(1, 1, 0), m=ones(1, 1, 0), i=i64([[[]]])),
    case("other_pools_where_no_window_fits", 22,
         "a = AveragePool <kernel_shape=[2, 4], strides=[1, 2], pads=[0, 1, 0, 0]> (x)"
         "l = LpPool <kernel_shape=[2, 1], dilations=[3, 1], ceil_mode=1> (x)"
         'v = MaxPool <kernel_shape=[9, 1], auto_pad="VALID"> (x)',
         {"x": ramp(1, 2, 3, 2)}, a=ones(1, 2, 2, 0), l=ones(1, 2, 0, 2), v=ones(1, 2, 0, 2)),
    case("conv_where_no_window_fits", 22,
         "y = Conv (x, w) s = Conv <strides=[2, 2], dilations=[1, 2]> (x, w)",
         {"x": ones(1, 8, 2, 3), "w": ones(8, 8, 3, 3)}, y=ones(1, 8, 0, 1), s=ones(1, 8, 0, 0)),
    case("col2im_without_blocks", 18, ints("i", [2]) + ints("b", [3]) + "y = Col2Im (x, i, b)",
         {"x": ones(1, 3, 0)}, y=zeros(1, 1, 2)),
    case("conv_transpose_of_nothing", 22, "y = ConvTranspose (x, w)",
         {"x": ones(1, 1, 0), "w": INF * ones(1, 1, 3)}, y=zeros(1, 1, 2)),
    case("empty_broadcasts_against_one", 24, ints("s", [0, 1]) + "y = Add (x, e) z = Expand (x, s)",
         {"x": ones(1, 3), "e": ones(0, 1)}, y=ones(0, 3), z=ones(0, 3)),
    case("empty_parts", 24, ints("s", [0, 2]) + "y = Concat <axis=0> (e, x, e) a, b = Split (x, s)",
         {"x": ramp(2), "e": ones(0)}, y=ramp(2), a=ones(0), b=ramp(2)),
    case("padding_nothing", 24, ints("p", [1, 2]) + "y = Pad (e, p, v)",
         {"e": ones(0), "v": f32(7)}, y=f32([7, 7, 7])),
    case("no_indices", 24, "y = Gather (x, i) s = ScatterElements (x, i, e)",
         {"x": ramp(2), "i": i64([]), "e": ones(0)}, y=ones(0), s=ramp(2)),
    case("empty_results", 24,
         ints("k", [0]) + "n = NonZero (x) t = Tile (x, k) v, i = TopK (x, k) c = ConstantOfShape (k)"
         "r = Range (a, b, a)",
         {"x": zeros(2), "a": i64(3), "b": i64(1)},
         n=i64([[]]), t=ones(0), v=ones(0), i=i64([]), c=ones(0), r=i64([])),
    case("nothing_to_search", 24, "n = NonZero (x) u, i, j, c = Unique (x) s = Size (x)",
         {"x": ones(2, 0)}, n=i64([[], []]), u=ones(0), i=i64([]), j=i64([]), c=i64([]), s=i64(0)),
    case("empty_rows", 24, "y = Softmax (x) l = LogSoftmax (x) h = Hardmax (x) n = LpNormalization (x)",
         {"x": ones(2, 0)}, y=ones(2, 0), l=ones(2, 0), h=ones(2, 0), n=ones(2, 0)),
    case("reshape_infers_zero", 24, ints("s", [3, -1]) + "y = Reshape (x, s)",
         {"x": ones(0, 6)}, y=ones(3, 0)),
    case("no_boxes", 24, ints("k", [5]) + "y = NonMaxSuppression (b, s, k)",
         {"b": ones(1, 0, 4), "s": ones(1, 1, 0)}, y=np.zeros((0, 3), np.int64)),
]

SEQUENTIAL = [
    # Each row stops at its own length, and the later steps of Y are zero.
    case("lstm_sequence_lens", 14,
         "w = Constant <value = float[1, 4, 1] {1, 1, 1, 1}> ()"
         "r = Constant <value = float[1, 4, 1] {0, 0, 0, 0}> ()"
         "y, h = LSTM <hidden_size=1> (x, w, r, , n)",
         {"x": ones(3, 2, 1), "n": np.array([2, 1], np.int32)}, slack=1,
         y=f32([lstm_on_ones(steps) for steps in (1, 1, 2, 0, 0, 0)]).reshape(3, 1, 2, 1),
         h=f32([[[lstm_on_ones(2)], [lstm_on_ones(1)]]])),
    case("loop_counter_as_scan_output", 13, f"y = Loop (m, k) <{COUNTING_BODY}>",
         {"m": i64(3), "k": np.array(True)}, y=i64([0, 1, 2])),
    case("loop_without_trips", 13, f"y = Loop (m, k) <{COUNTING_BODY}>",
         {"m": i64(0), "k": np.array(True)}, y=i64([])),
    case("loop_value_that_grows", 13,
         "y = Loop (m, , x) <body = b (int64 n, bool c, float[?] v) => (bool more, float[?] o) {"
         "more = Identity (c) o = Concat <axis=0> (v, x) }>",
         {"m": i64(2), "x": ramp(2)}, y=f32([1, 2] * 3)),
    case("branch_not_taken_may_be_invalid", 13,
         "y = If (c) <then_branch = t () => (float[?] a) { a = Neg (x) },"
         f"else_branch = e () => (float[?] b) {{ {ints('s', [5])} b = Reshape (x, s) }}>",
         {"c": np.array(True), "x": ramp(2)}, y=-ramp(2)),
]
# fmt: on


@pytest.mark.targets("cpu", "cuda", "cuda-sim")
@pytest.mark.parametrize("optimize", [True, False], ids=["optimised", "plain"])
@pytest.mark.parametrize("inputs", ["static", "dynamic", "constant"])
@pytest.mark.parametrize(
    ("opset", "body", "feeds", "outputs", "slack"),
    [
        *GEOMETRY,
        *WHAT_EXPORTERS_MEAN,
        *NUMBERS,
        *ZEROS_AND_INFINITIES,
        *LARGE_INTEGERS,
        *OLD_OPSETS,
        *EXPERIMENTAL,
        *EMPTY,
        *SEQUENTIAL,
    ],
)
def test_edge_case(target, opset, body, feeds, outputs, slack, inputs, optimize):
    model = text_model(body, feeds, outputs, opset, dynamic=inputs == "dynamic")
    got = target.run(model, freeze(model, feeds) if inputs == "constant" else feeds, optimize=optimize)
    for name, want in outputs.items():
        assert_right(got[name], want, want.dtype, slack)
