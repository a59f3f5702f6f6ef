<?xml version="1.0" encoding="UTF-8"?>
<!-- For `surehand serve`: the workers' own output and TorchServe's warnings, and no files. -->
<Configuration status="off" shutdownHook="disable">
  <Appenders>
    <Console name="worker" target="SYSTEM_ERR">
      <PatternLayout pattern="%m%n" charset="UTF-8"/>
      <RegexFilter onMatch="DENY" onMismatch="NEUTRAL" regex="(Backend received inference|s_name_part0=|Listening on |Successfully loaded .*metrics|\[PID\]|Torch worker started|Python runtime: |Connection accepted|model_name: |Frontend disconnected).*"/>
    </Console>
    <Console name="server" target="SYSTEM_ERR">
      <PatternLayout pattern="%d{DEFAULT} torchserve %p %m%n" alwaysWriteExceptions="false" charset="UTF-8"/>
      <!-- The first is about the model API, which is off. The second comes from polling. -->
      <RegexFilter onMatch="DENY" onMismatch="NEUTRAL" regex="(Your torchserve instance can access any URL|worker pid is not available).*"/>
    </Console>
  </Appenders>
  <Loggers>
    <Logger name="MODEL_LOG" level="info" additivity="false">
      <AppenderRef ref="worker"/>
    </Logger>
    <Logger name="org.apache" level="off"/>
    <Root level="warn">
      <AppenderRef ref="server"/>
    </Root>
  </Loggers>
</Configuration>
