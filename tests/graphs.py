"""Writes small ONNX files."""


def write(path, text, **weights):
    """Saves a graph that is given in ONNX's text format."""
    import onnx

    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> {text}')
    model.graph.initializer.extend(
        map(onnx.numpy_helper.from_array, weights.values(), weights, strict=True)
    )
    onnx.save(model, path)
    return path


def write_linear(path, weights, side):
    """Saves a linear classifier of RGB images, which takes their channels first."""
    text = f"""linear (float[B, 3, {side}, {side}] images) => (float[B, ?] logits) {{
        flat = Flatten(images)
        logits = MatMul(flat, weights)
    }}"""
    return write(path, text, weights=weights.astype("float32"))
