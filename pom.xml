<?xml version="1.0" encoding="UTF-8"?>
<project xmlns="http://maven.apache.org/POM/4.0.0"
         xmlns:xsi="http://www.w3.org/2001/XMLSchema-instance"
         xsi:schemaLocation="http://maven.apache.org/POM/4.0.0 https://maven.apache.org/xsd/maven-4.0.0.xsd">
  <modelVersion>4.0.0</modelVersion>

  <groupId>org.flashattn</groupId>
  <artifactId>flashattn-parent</artifactId>
  <version>0.1.0-SNAPSHOT</version>
  <packaging>pom</packaging>

  <name>flashattn parent</name>
  <description>Exact, memory-efficient attention for the JVM, on GPUs and CPUs</description>

  <licenses>
    <license>
      <name>Apache-2.0</name>
      <url>https://www.apache.org/licenses/LICENSE-2.0.txt</url>
    </license>
  </licenses>

  <modules>
    <module>flashattn-cpp</module>
    <module>testkit</module>
    <module>flashattn-presets</module>
    <module>flashattn-platform-cpu</module>
    <module>flashattn-platform</module>
    <module>integrations/pytorch</module>
    <module>integrations/distributed</module>
    <module>samples</module>
  </modules>

  <properties>
    <!-- auto, all, cpu, or plug-ins separated by commas. See docs/building.md. -->
    <flashattn.backends>auto</flashattn.backends>
    <!-- Whether sm90 is built for racecheck. See docs/testing.md. -->
    <flashattn.racecheck>OFF</flashattn.racecheck>
    <!-- The architectures that the sm80 plug-in has machine code for, beside its PTX. -->
    <flashattn.sm80.code>80,120</flashattn.sm80.code>
    <!-- auto, pinned or system. -->
    <flashattn.toolchain>auto</flashattn.toolchain>
    <!-- Whether the C++ compiler's warnings are errors. -->
    <flashattn.werror>OFF</flashattn.werror>
    <!-- The host's, by the profiles below. See docs/building.md. -->
    <flashattn.platform>linux-x86_64</flashattn.platform>
    <cuda.platform>${flashattn.platform}</cuda.platform>
    <!-- The jars of sources and Javadoc come in time for mvn install, and do not slow mvn package. -->
    <documents.phase>verify</documents.phase>
    <documents.strict>false</documents.strict>

    <maven.compiler.release>17</maven.compiler.release>
    <project.build.sourceEncoding>UTF-8</project.build.sourceEncoding>

    <javacpp.version>1.5.13</javacpp.version>
    <cuda.version>13.1-9.19-${javacpp.version}</cuda.version>
    <pytorch.version>2.10.0-${javacpp.version}</pytorch.version>
    <openblas.version>0.3.31-${javacpp.version}</openblas.version>
    <gson.version>2.13.2</gson.version>
    <!-- Jupiter is 5.x, and its platform 1.x. -->
    <junit.release>14.5</junit.release>
  </properties>

  <dependencyManagement>
    <dependencies>
      <dependency>
        <groupId>org.junit</groupId>
        <artifactId>junit-bom</artifactId>
        <version>5.${junit.release}</version>
        <type>pom</type>
        <scope>import</scope>
      </dependency>
      <dependency>
        <groupId>org.assertj</groupId>
        <artifactId>assertj-core</artifactId>
        <version>3.27.7</version>
        <exclusions>
          <!-- 8 MB that only soft assertions and AssertJ's assumptions need. -->
          <exclusion>
            <groupId>net.bytebuddy</groupId>
            <artifactId>byte-buddy</artifactId>
          </exclusion>
        </exclusions>
      </dependency>
    </dependencies>
  </dependencyManagement>

  <build>
    <pluginManagement>
      <plugins>
        <plugin>
          <artifactId>maven-clean-plugin</artifactId>
          <version>3.5.0</version>
        </plugin>
        <plugin>
          <artifactId>maven-resources-plugin</artifactId>
          <version>3.3.1</version>
        </plugin>
        <plugin>
          <artifactId>maven-install-plugin</artifactId>
          <version>3.1.4</version>
        </plugin>
        <plugin>
          <artifactId>maven-deploy-plugin</artifactId>
          <version>3.1.4</version>
        </plugin>
        <plugin>
          <artifactId>maven-dependency-plugin</artifactId>
          <version>3.8.1</version>
        </plugin>
        <plugin>
          <artifactId>maven-javadoc-plugin</artifactId>
          <version>3.11.2</version>
        </plugin>
        <plugin>
          <artifactId>maven-shade-plugin</artifactId>
          <version>3.6.1</version>
        </plugin>
        <plugin>
          <groupId>org.codehaus.mojo</groupId>
          <artifactId>exec-maven-plugin</artifactId>
          <version>3.5.1</version>
        </plugin>
        <plugin>
          <groupId>org.bytedeco</groupId>
          <artifactId>javacpp</artifactId>
          <version>${javacpp.version}</version>
        </plugin>
        <plugin>
          <artifactId>maven-compiler-plugin</artifactId>
          <version>3.14.1</version>
        </plugin>
        <plugin>
          <artifactId>maven-jar-plugin</artifactId>
          <version>3.4.2</version>
          <configuration>
            <!-- The plug-in's own check of freshness overlooks files that were removed. -->
            <forceCreation>true</forceCreation>
          </configuration>
        </plugin>
        <plugin>
          <artifactId>maven-surefire-plugin</artifactId>
          <version>3.5.4</version>
          <configuration>
            <systemPropertyVariables>
              <org.bytedeco.javacpp.cachedir>${project.build.directory}/javacpp-cache</org.bytedeco.javacpp.cachedir>
            </systemPropertyVariables>
          </configuration>
        </plugin>
        <plugin>
          <groupId>com.diffplug.spotless</groupId>
          <artifactId>spotless-maven-plugin</artifactId>
          <version>3.5.1</version>
          <configuration>
            <java>
              <googleJavaFormat>
                <version>1.28.0</version>
              </googleJavaFormat>
            </java>
          </configuration>
        </plugin>
      </plugins>
    </pluginManagement>
  </build>

  <profiles>
    <profile>
      <id>on-linux-arm64</id>
      <activation>
        <os>
          <name>linux</name>
          <arch>aarch64</arch>
        </os>
      </activation>
      <properties>
        <flashattn.platform>linux-arm64</flashattn.platform>
      </properties>
    </profile>
    <profile>
      <id>on-macosx-arm64</id>
      <activation>
        <os>
          <family>mac</family>
          <arch>aarch64</arch>
        </os>
      </activation>
      <properties>
        <flashattn.platform>macosx-arm64</flashattn.platform>
        <!-- The CUDA presets have no jar for macOS. This one resolves, and is never loaded. -->
        <cuda.platform>linux-x86_64</cuda.platform>
      </properties>
    </profile>

    <!-- Error Prone, and every compiler warning as an error. -->
    <profile>
      <id>lint</id>
      <properties>
        <flashattn.werror>ON</flashattn.werror>
      </properties>
      <build>
        <plugins>
          <!-- Maven would not recompile, and so not check, classes that a plain build left. -->
          <plugin>
            <artifactId>maven-clean-plugin</artifactId>
            <executions>
              <execution>
                <id>remove-classes</id>
                <phase>initialize</phase>
                <goals>
                  <goal>clean</goal>
                </goals>
                <configuration>
                  <excludeDefaultDirectories>true</excludeDefaultDirectories>
                  <filesets>
                    <fileset>
                      <directory>${project.build.directory}</directory>
                      <includes>
                        <include>classes/**</include>
                        <include>test-classes/**</include>
                      </includes>
                    </fileset>
                  </filesets>
                </configuration>
              </execution>
            </executions>
          </plugin>
          <plugin>
            <artifactId>maven-compiler-plugin</artifactId>
            <configuration>
              <fork>true</fork>
              <executable>${java.home}/bin/javac</executable>
              <compilerArgs>
                <arg>-Xlint:all,-processing,-path</arg>
                <arg>-Werror</arg>
                <arg>-XDcompilePolicy=simple</arg>
                <arg>--should-stop=ifError=FLOW</arg>
                <arg>-Xplugin:ErrorProne</arg>
                <arg>-J--add-exports=jdk.compiler/com.sun.tools.javac.api=ALL-UNNAMED</arg>
                <arg>-J--add-opens=jdk.compiler/com.sun.tools.javac.code=ALL-UNNAMED</arg>
                <arg>-J--add-opens=jdk.compiler/com.sun.tools.javac.comp=ALL-UNNAMED</arg>
                <arg>-J--add-exports=jdk.compiler/com.sun.tools.javac.file=ALL-UNNAMED</arg>
                <arg>-J--add-exports=jdk.compiler/com.sun.tools.javac.main=ALL-UNNAMED</arg>
                <arg>-J--add-exports=jdk.compiler/com.sun.tools.javac.model=ALL-UNNAMED</arg>
                <arg>-J--add-exports=jdk.compiler/com.sun.tools.javac.parser=ALL-UNNAMED</arg>
                <arg>-J--add-exports=jdk.compiler/com.sun.tools.javac.processing=ALL-UNNAMED</arg>
                <arg>-J--add-exports=jdk.compiler/com.sun.tools.javac.tree=ALL-UNNAMED</arg>
                <arg>-J--add-exports=jdk.compiler/com.sun.tools.javac.util=ALL-UNNAMED</arg>
              </compilerArgs>
              <annotationProcessorPaths>
                <path>
                  <groupId>com.google.errorprone</groupId>
                  <artifactId>error_prone_core</artifactId>
                  <version>2.42.0</version>
                </path>
              </annotationProcessorPaths>
            </configuration>
          </plugin>
        </plugins>
      </build>
    </profile>

    <!-- scripts/release_bundle.py takes the sources and the Javadoc after mvn package. -->
    <profile>
      <id>release</id>
      <properties>
        <documents.phase>package</documents.phase>
        <documents.strict>true</documents.strict>
      </properties>
    </profile>

    <!-- The PyTorch sample, whose libraries are a large download. See docs/integrations.md. -->
    <profile>
      <id>training</id>
      <modules>
        <module>training</module>
      </modules>
    </profile>

    <!-- The artifact for Jlama, which needs a later JDK. See docs/integrations.md. -->
    <profile>
      <id>jlama</id>
      <modules>
        <module>integrations/jlama</module>
      </modules>
    </profile>

    <!-- Run by scripts/api/check.py: japicmp, and the libraries that the library is compiled against. -->
    <profile>
      <id>api-check</id>
      <dependencies>
        <dependency>
          <groupId>com.github.siom79.japicmp</groupId>
          <artifactId>japicmp</artifactId>
          <version>0.27.0</version>
        </dependency>
        <dependency>
          <groupId>org.bytedeco</groupId>
          <artifactId>cuda</artifactId>
          <version>${cuda.version}</version>
        </dependency>
        <dependency>
          <groupId>com.google.code.gson</groupId>
          <artifactId>gson</artifactId>
          <version>${gson.version}</version>
        </dependency>
      </dependencies>
    </profile>

    <!-- Run by scripts/pack-tests: fetches what runs the tests without Maven. -->
    <profile>
      <id>pack-tests</id>
      <build>
        <plugins>
          <plugin>
            <artifactId>maven-dependency-plugin</artifactId>
            <inherited>false</inherited>
            <executions>
              <execution>
                <phase>package</phase>
                <goals>
                  <goal>copy</goal>
                </goals>
                <configuration>
                  <outputDirectory>${pack.directory}/lib</outputDirectory>
                  <artifactItems>
                    <artifactItem>
                      <groupId>org.junit.platform</groupId>
                      <artifactId>junit-platform-console-standalone</artifactId>
                      <version>1.${junit.release}</version>
                    </artifactItem>
                    <artifactItem>
                      <groupId>org.assertj</groupId>
                      <artifactId>assertj-core</artifactId>
                    </artifactItem>
                  </artifactItems>
                </configuration>
              </execution>
            </executions>
          </plugin>
        </plugins>
      </build>
    </profile>
  </profiles>
</project>
