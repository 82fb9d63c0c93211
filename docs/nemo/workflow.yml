# A ReAct agent whose tools come through the signing proxy. See docs/frameworks.md.
function_groups:
  ops:
    _type: mcp_client
    server:
      transport: streamable-http
      url: http://127.0.0.1:7415/mcp
    # A denied call should not be tried again.
    reconnect_enabled: false

llms:
  # model.py
  scripted:
    _type: openai
    base_url: http://127.0.0.1:8000/v1
    model_name: scripted
    api_key: unused

workflow:
  _type: react_agent
  llm_name: scripted
  tool_names: [ops]
