- id: opcheck
  name: opcheck
  description: Fail if a target won't run an ONNX model. Name targets in args or in [tool.opcheck].
  entry: opcheck scan
  language: python
  files: (?i)\.onnx(txt|text)?$
  require_serial: true
