<?xml version="1.0" encoding="UTF-8"?>
<!-- For `surehand serve`: the workers' own output and TorchServe's warnings. -->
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
    <!-- A worker's death shows nowhere in the management API, so serve watches for its thread here. -->
    <File name="restarts" fileName="restarts.log">
      <PatternLayout pattern="%t%n" charset="UTF-8"/>
      <RegexFilter onMatch="ACCEPT" onMismatch="DENY" regex="Retry worker.*"/>
    </File>
  </Appenders>
  <Loggers>
    <Logger name="MODEL_LOG" level="info" additivity="false">
      <AppenderRef ref="worker"/>
    </Logger>
    <Logger name="org.pytorch.serve.wlm.WorkerThread" level="info" additivity="false">
      <AppenderRef ref="server" level="warn"/>
      <AppenderRef ref="restarts"/>
    </Logger>
    <Logger name="org.apache" level="off"/>
    <Root level="warn">
      <AppenderRef ref="server"/>
    </Root>
  </Loggers>
</Configuration>
