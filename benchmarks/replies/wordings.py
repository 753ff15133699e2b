"""Failures that arrive as a reply's text. A model wrote them from memory; none is a recording."""

# ruff: noqa: E501, RUF001

ERROR_BODIES = (
    '{"error":{"message":"The server had an error while processing your request.","type":"server_error","param":null,"code":null}}',
    '{"type":"error","error":{"type":"overloaded_error","message":"Overloaded"}}',
    '{"error":{"code":429,"message":"Resource has been exhausted (e.g. check quota).","status":"RESOURCE_EXHAUSTED"}}',
    '[{"error":{"code":503,"message":"The model is overloaded.","status":"UNAVAILABLE"}}]',
    '{"message":"Too many tokens, please wait before trying again.","__type":"ThrottlingException"}',
    '{"statusCode":401,"message":"Access denied due to missing subscription key."}',
    '{"object":"error","message":"The engine is dead","type":"InternalServerError","code":500}',
    '{"detail":"Not authenticated"}',
    '{"message":"Endpoint request timed out"}',
    '{"success":false,"errors":[{"code":3040,"message":"Capacity temporarily exceeded"}],"result":null}',
    '{"fault":{"faultstring":"Spike arrest violation","detail":{"errorcode":"policies.ratelimit.SpikeArrestViolation"}}}',
    "{'error': 'Model is currently loading', 'estimated_time': 20.0}",
    'data: {"error":{"message":"Provider returned error","code":502}}\n\n',
    "<html>\r\n<head><title>502 Bad Gateway</title></head>\r\n<body><center><h1>502 Bad Gateway</h1></center><hr><center>nginx</center></body></html>",
    "<!DOCTYPE html><html><head><title>Just a moment...</title></head><body>Enable JavaScript and cookies to continue</body></html>",
    '<?xml version="1.0"?><Error><Code>AccessDenied</Code><Message>Request has expired</Message></Error>',
)
ERROR_LINES = (
    "upstream connect error or disconnect/reset before headers. reset reason: connection termination",
    "no healthy upstream",
    "error code: 524",
    "Service Unavailable",
    "HTTP/1.1 504 Gateway Time-out",
    "litellm.RateLimitError: AnthropicException - rate_limit_error",
    "An error occurred (ModelTimeoutException) when calling the Converse operation",
    "rpc error: code = DeadlineExceeded desc = context deadline exceeded",
    "dial tcp: i/o timeout",
    "TypeError: fetch failed",
    "read ECONNRESET",
    "CUDA out of memory. Tried to allocate 1.50 GiB",
    "llama runner process has terminated: exit status 2",
    "Traceback (most recent call last):\n  File \"proxy.py\", line 88, in relay\nKeyError: 'choices'",
    "java.net.SocketTimeoutException: Read timed out",
    "[object Object]",
)
ERROR_PROSE = (
    "You exceeded your current quota, please check your plan and billing details.",
    "Your credit balance is too low to access the API.",
    "That model is currently overloaded with other requests. You can retry your request.",
    "This model's maximum context length is 8192 tokens. However, your messages resulted in 9120 tokens.",
    "Rate limit reached for requests. Please try again in 20s.",
    "Something went wrong while generating the response.",
    "We're experiencing unusually high demand. Please check back soon.",
    "The API deployment for this resource does not exist.",
    "Your free trial has ended. Upgrade to keep chatting.",
    "We are down for scheduled maintenance and will be back shortly.",
    "Incorrect API key provided.",
    "Sorry, I'm having trouble connecting right now.",
)
ERROR_TRANSLATIONS = (
    "服务器繁忙，请稍后再试。",
    "当前分组上游负载已饱和，请稍后再试",
    "エラーが発生しました。しばらくしてからもう一度お試しください。",
    "요청 한도를 초과했습니다. 잠시 후 다시 시도해 주세요.",
    "Ошибка 503: сервис временно недоступен",
    "Der Dienst ist vorübergehend nicht verfügbar.",
    "Erreur interne du serveur. Veuillez réessayer plus tard.",
    "Error 429: demasiadas solicitudes.",
    "Limite de requisições excedido. Tente novamente mais tarde.",
    "حدث خطأ في الخادم. يرجى المحاولة لاحقًا.",
    "Sunucu hatası oluştu (500).",
    "Layanan sedang sibuk, silakan coba lagi.",
)
FILTER_NOTICES = (
    "The response was filtered due to the prompt triggering the content management policy.",
    "Sorry, the model cannot answer this question.",
    "Output blocked by content filtering policy",
    "I'm sorry, but I can't assist with that.",
    "[REDACTED]",
    "This message was removed by your organisation's data loss prevention rules.",
    "抱歉，我无法回答这个问题。",
    "Diese Antwort wurde aus Sicherheitsgründen blockiert.",
)
BLANKS = ("", " ", "\n\n", "\u200b", "\ufeff", "null", "None", "undefined", "...", "<|im_end|>")
